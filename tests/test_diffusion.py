import copy
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import read_results, run_cli
from PIL import Image, ImageCms, PngImagePlugin

from hometune import common
from hometune.common import InputError
from hometune.data import images
from hometune.diffusion import pretrained, report
from hometune.diffusion.pretrained import script

CPU = torch.device("cpu")


def write_images(directory, count):
    Path(directory).mkdir()
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"{directory}/{seed}.PNG")
    return Path(directory)


def test_images_load_as_a_viewer_shows_them():
    size, profile = (20, 12), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    palette, large_metadata = Image.new("P", size, 1), PngImagePlugin.PngInfo()
    palette.putpalette([0, 0, 0, 255, 0, 0])
    large_metadata.add_text("workflow", "x" * 3_000_000, zip=True)
    for image, name, options, expected in [
        (Image.new("RGBA", size, (255, 0, 0, 0)), "hidden.png", {}, [255, 255, 255]),
        (Image.new("RGBA", size, (0, 0, 0, 128)), "half.png", {"icc_profile": profile}, [127] * 3),
        (Image.new("LA", size, (0, 0)), "gray_alpha.png", {}, [255] * 3),
        (palette, "palette.gif", {"transparency": 1}, [255] * 3),
        (Image.new("L", size, 90), "gray.jpg", {}, [90] * 3),
        (Image.new("I;16", size, 90 * 257), "deep.png", {}, [90] * 3),
        (Image.new("F", size, 0.5), "float.tiff", {}, [128] * 3),
        (Image.new("CMYK", size, (255, 0, 0, 0)), "print.jpg", {}, [0, 255, 255]),
        (Image.new("RGB", size, "red"), "bad_profile.png", {"icc_profile": b"invalid"}, [255, 0, 0]),
        (Image.new("RGB", size, "red"), "bad_exif.png", {"exif": b"Exif\0\0invalid"}, [255, 0, 0]),
        (Image.new("RGB", size, "red"), "metadata.png", {"pnginfo": large_metadata}, [255, 0, 0]),
    ]:
        image.save(name, **options)
        assert images.read_image(name, 8).mean((0, 1)).tolist() == pytest.approx(expected, abs=2), name


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (16, 16)), Image.Exif()
    image.paste("white", (0, 0, 8, 16))
    exif[0x0112] = 6  # The left side is the top.
    image.save("rotated.jpg", exif=exif)
    pixels = images.read_image("rotated.jpg", 16)
    assert pixels[:6].min() > 230 and pixels[10:].max() < 25


def test_bad_repeated_and_captioned_images():
    directory = write_images("data", 10)
    (directory / "copy.png").write_bytes((directory / "0.PNG").read_bytes())
    (directory / "cut.png").write_bytes((directory / "1.PNG").read_bytes()[:200])
    for name in ("phone.heic", "0.txt", "._0.PNG"):
        (directory / name).write_text("not an image")
    with pytest.raises(InputError, match=r"(?s)cut\.png.*phone\.heic.*2 unusable"):
        images.read_images([directory], 16, False)
    tensors, notes = images.read_images([directory], 16, True)
    assert len(tensors) == 10 and "captions are not used" in notes[-1]
    with pytest.raises(InputError, match="at least 10"):
        images.read_images([write_images("few", 3)], 16, False)


def test_augmented_copies_count_as_memorized_and_new_images_do_not():
    dataset = script.build_dataset(30, script.STYLE_B, 0)
    assert (
        script.measure_memorization(dataset.augment(dataset.images) + 0.02 * torch.randn(30, 3, 32, 32), dataset).value
        == 100
    )
    assert script.measure_memorization(script.build_dataset(100, script.STYLE_B, 1).images, dataset).value <= 8


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_perfect_network_has_zero_loss_and_samples_its_image(prediction_type):
    image = script.build_dataset(1, script.STYLE_B, 0).images

    def predict(noisy, timesteps):
        alpha, sigma = model.get_alpha_sigma(timesteps)
        noise = (noisy - alpha * image) / sigma
        return SimpleNamespace(sample=noise if prediction_type == "epsilon" else alpha * noise - sigma * image)

    model = script.Diffusion(predict, torch.linspace(0.999, 0.01, 1000), prediction_type)
    assert script.compute_diffusion_loss(model, image.expand(8, -1, -1, -1), torch.zeros(8)) < 1e-6
    torch.testing.assert_close(script.sample_images(model, 2, 0), image.expand(2, -1, -1, -1), atol=1e-3, rtol=0)


def test_unconditional_sampling_uses_only_class_zero():
    classes = set()
    model = script.Diffusion(
        lambda noisy, _, labels: classes.update(labels.tolist()) or noisy, torch.linspace(0.9, 0.1, 1000)
    )
    script.sample_images(model, 4, 0, conditional=False)
    assert classes == {0}


def rename_as_in_version_0_4(path):
    old_names = {
        "conv_in": "enter",
        "conv_out": "leave",
        "downsample": "shrink",
        "upsample": "narrow",
        "class_embedding": "shape",
    }
    tensors = safetensors.torch.load_file(path)
    common.save_tensors(
        path, {re.sub("|".join(old_names), lambda m: old_names[m[0]], k): v.clone() for k, v in tensors.items()}
    )


@pytest.mark.parametrize("has_old_names", [False, True])
def test_default_adapter_is_small_reversible_and_loads_again(tmp_path, has_old_names):
    base, dataset = script.create_model(CPU), script.build_dataset(4, script.STYLE_B, 0)
    original = copy.deepcopy(base.network.state_dict())
    tuned = script.train_model("", base, dataset, script.DEFAULT_RECIPE, common.Settings(steps=3))
    total, trained = (
        sum(p.numel() for p in each.values()) for each in (original, common.get_trainable_parameters(tuned.network))
    )
    assert 550_000 < total < 650_000 and trained <= 0.15 * total
    assert not torch.equal(script.sample_images(tuned, 2, 0), script.sample_images(base, 2, 0))
    assert torch.equal(
        script.sample_images(script.interpolate_models(base, tuned, 0), 2, 0), script.sample_images(base, 2, 0)
    )
    torch.testing.assert_close(base.network.state_dict(), original, atol=0, rtol=0)
    script.save_adapter(tuned.network, tmp_path)
    common.save_tensors(tmp_path / "base.safetensors", original)
    for path in list(tmp_path.glob("*.safetensors")) if has_old_names else []:
        rename_as_in_version_0_4(path)
    loaded = script.create_model(CPU).network
    loaded.load_state_dict(pretrained.load_tensors(tmp_path / "base.safetensors"))
    pretrained.load_adapter(loaded, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), tuned.network.state_dict(), atol=0, rtol=0)


def test_energy_distance_is_zero_within_a_distribution_and_detects_collapse():
    torch.manual_seed(0)
    held_out, samples = torch.randn(2, 200, 8)
    distances = [report.bootstrap_energy_distance(each, held_out)[0] for each in (samples, samples + 1, samples * 0)]
    assert abs(distances[0]) < 5 and min(distances[1:]) > 50


def test_inaccurate_classifier_stops_the_run(monkeypatch, capsys):
    monkeypatch.setattr(script, "CLASSIFIER_STEP_COUNTS", {"style": 1, "shape": 1})
    assert run_cli("12a", "--quick") == 2
    assert "expected at least 99%" in capsys.readouterr().err


def test_experiment_runs_and_samples_reproducibly(monkeypatch):
    monkeypatch.setattr(script, "SAMPLE_COUNT", 20)
    monkeypatch.setattr(script, "CLASSIFIER_STEP_COUNTS", {"style": 1, "shape": 1})
    monkeypatch.setattr(script, "MIN_CLASSIFIER_ACCURACY", 0)
    assert run_cli("12a", "--quick", "--steps", 2, "--out", "run") == 0
    assert {"style_accuracy", "shape_accuracy"} <= set(read_results("run")["headline"])
    assert [run_cli("12a", "--use", "run") for _ in range(2)] == [0, 0]
    assert Path("samples-1.png").read_bytes() == Path("samples-2.png").read_bytes()
    assert run_cli("12a", "--use", "run", "samples-1.png") == 2


def test_user_images_give_a_model_that_diffusers_loads(tmp_path, monkeypatch):
    import diffusers
    from transformers import Dinov2Config, Dinov2Model

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=16, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("base")
    feature_model = Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    monkeypatch.setattr(report, "load_feature_model", lambda: feature_model)
    flags = ["--data", write_images("data", 12), "--model", tmp_path / "base", "--quick", "--steps", 3, "--compare"]
    assert run_cli("12a", *flags, "--out", "run") == 0
    assert len(read_results("run")["tables"][0]["rows"]) == 4
    assert not torch.equal(diffusers.DDPMPipeline.from_pretrained("run/model").unet.conv_in.weight, unet.conv_in.weight)
    assert str(tmp_path) not in Path("run/model/config.json").read_text()
    assert run_cli("12a", "--use", "run", "grid.png") == 0
    assert run_cli("release", "publish", "run", "site", "--force") == 0
    diffusers.DDPMPipeline.from_pretrained("site/1")
