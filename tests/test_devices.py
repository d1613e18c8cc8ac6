"""Every recipe's training and inference step: MPS must have its operators, and a GPU must agree with the CPU.

A case is a function of the device that returns a loss and its model. It needs no download.
"""

import functools
from importlib.resources import files
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from helpers import create_offline_parakeet, create_random_whisper, make_clip, make_noise, randomize_adapters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hometune
from hometune import common, recipes
from hometune.evaluation.metrics import NameMatcher
from hometune.parakeet import names, training
from hometune.whisper import decode, encoder


def run_whisper_case(recipe, device):
    from transformers import WhisperFeatureExtractor

    script, tokens = (
        encoder.script,
        {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    )
    base = create_random_whisper(
        d_model=48, vocab_size=99, max_target_positions=24, begin_suppress_tokens=[2], **tokens
    )
    hometune.accelerate(base.to(device).requires_grad_(False))
    student, processor = (
        common.clone_with_shared_weights(base),
        SimpleNamespace(feature_extractor=WhisperFeatureExtractor()),
    )
    get_encode = functools.partial(functools.partial, encoder.encode_audio, base, processor, common.TensorCache())
    batch = [
        script.Example(script.Window((make_clip(seed=n),)), list(range(1, n)), [i % 3 - 1.0 for i in range(1, n)])
        for n in (6, 20)
    ]
    if recipe == "full":
        student.model.decoder.requires_grad_(True)
        loss = script.compute_full_loss(student, batch, get_encode(encoder.Precision.MIXED))
    else:
        common.add_lora(student, script.LORA_PATTERN, 4)
        randomize_adapters(student)
        loss = script.LoRAObjective(base, [5, 6], get_encode(encoder.Precision.SUBSAMPLED), common.TensorCache())(
            student, batch
        )
    decode.decode_greedy(student, get_encode(encoder.Precision.EXACT)([example.window for example in batch]), [1])
    return loss, student


def run_parakeet_case(name, device):
    base, script = create_offline_parakeet(device), training.script
    recipe = {
        "top": script.TOP_LAYERS,
        "all": script.ALL_LAYERS,
        "full": script.FULL,
        "predictor": script.Recipe(0, 0, ("decoder", "joint")),
    }[name]
    student = training.make_student(base, recipe)
    randomize_adapters(student)
    batch = [make_clip("a 15", 0, 1.0), make_clip("", 1, 0.6), make_clip("b", 2, 0.8, kind=script.REPLAY)]
    training.merge_student(base, recipe, student, 0.5).transcribe(batch)
    return script.compute_batch_loss(base.get_frozen_encoder(), student, batch, recipe), student


def run_parakeet_names_case(device):
    base, clips = create_offline_parakeet(device), [make_clip("a Bob", 0, 1.0, kind="name"), make_clip("b", 1, 0.6)]
    student = names.make_student(base)
    randomize_adapters(student)
    return names.Objective(base, [4], [[5, 6]])(
        student, names.build_examples(base, clips, NameMatcher(["Bob"]))
    ), student


def run_keyword_case(recipe, device):
    script, whisper_encoder = recipes.load_script(recipes.KEYWORDS), create_random_whisper(d_model=16).model.encoder
    frontend = script.LogMel(40) if recipe == "cnn" else script.FrozenEncoder(whisper_encoder)
    model = (script.KeywordCNN(3) if recipe == "cnn" else script.Head(16, 3)).to(device)
    features = script.extract_features(frontend.to(device).eval(), np.stack(list(map(make_noise, range(3)))), device)
    inputs = (model, features.to(device).float(), torch.arange(3).to(device))
    loss = script.compute_loss(*inputs, augment=False)
    script.compute_loss(*inputs, augment=True)  # Its random numbers differ by device.
    return loss, model


def run_diffusion_case(recipe, device):
    from hometune.diffusion.command import PRETRAINED_RECIPE, script

    model = script.create_model(device)
    if recipe == "pretrained":
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
        unet = pytest.importorskip("diffusers").UNet2DModel(layers_per_block=1, **blocks)
        model = script.Diffusion(unet.to(device, memory_format=torch.channels_last), model.alphas.sqrt(), "epsilon")
    if recipe != "full":
        script.add_adapter(model.network, script.DEFAULT_RECIPE if recipe == "default" else PRETRAINED_RECIPE)
        randomize_adapters(model.network)
    script.sample_images(model, 2, 0, size=8)
    dataset = script.build_dataset(2, script.STYLE_B, 0)
    return script.compute_diffusion_loss(model, dataset.images.to(device), dataset.classes.to(device)), model.network


CASES = {
    **{f"12a {name}": functools.partial(run_diffusion_case, name) for name in ("default", "full", "pretrained")},
    **{f"12b {name}": functools.partial(run_keyword_case, name) for name in ("head", "cnn")},
    **{f"12c {name}": functools.partial(run_whisper_case, name) for name in ("lora", "full")},
    **{f"13 {name}": functools.partial(run_parakeet_case, name) for name in ("top", "all", "full", "predictor")},
    "13 names": run_parakeet_names_case,
}


def run_step(case, device):
    torch.manual_seed(0)
    loss, model = CASES[case](torch.device(device))
    loss.backward()
    parameters = list(common.get_trainable_parameters(model).values())
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters if parameter.grad is not None]).cpu()
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    torch.optim.AdamW(parameters, fused=True).step()
    return loss.item(), gradient


@pytest.fixture(autouse=True)
def disable_reduced_precision(monkeypatch, float32_only):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@functools.cache
def load_native_functions():
    entries = yaml.load(
        (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(), yaml.CSafeLoader
    )
    return {entry["func"].split("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    entry = load_native_functions()[name]
    backends = ",".join(entry.get("dispatch", {})).replace(" ", "").split(",")
    if any(backend == "MPS" or backend.startswith("Composite") and "Nested" not in backend for backend in backends):
        return True
    return runs_on_mps(entry["structured_delegate"]) if "structured_delegate" in entry else "dispatch" not in entry


# The CPU's own kernels for attention and LSTM. On MPS the same public calls choose other ones.
CHOSEN_BY_DEVICE = ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.float64_operators = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.name().removeprefix("aten::")
        if operator.namespace == "aten" and not name.startswith(CHOSEN_BY_DEVICE):
            self.operators.add(name)
        if any(isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64 for leaf in tree_leaves((args, result))):
            self.float64_operators.add(name)
        return result


def test_recorder_detects_what_mps_lacks():
    with OperatorRecorder() as recorder:
        torch.ones(2, dtype=torch.float64) + 1
        torch.geqrf(torch.ones(2, 2)), torch.ops.aten._standard_gamma(torch.ones(1)), torch.ones(2, 2).to_mkldnn()
    assert "add.Tensor" in recorder.float64_operators
    assert runs_on_mps("add.Tensor")
    assert not all(map(runs_on_mps, recorder.operators))


@pytest.mark.parametrize("case", CASES)
def test_mps_has_every_operator_and_nothing_is_float64(case):
    with OperatorRecorder() as recorder:
        run_step(case, "cpu")
    assert len(recorder.operators) > 15
    assert not {name for name in recorder.operators if name in load_native_functions() and not runs_on_mps(name)}
    # The feature extractors build their mel filters in float64, on the CPU, and convert them there.
    assert not recorder.float64_operators - {"lift_fresh", "_to_copy"}


@pytest.mark.parametrize("case", CASES)
def test_gpu_agrees_with_the_cpu(case):
    device = common.select_device()
    if device.type == "cpu":
        pytest.skip("no MPS or CUDA device")
    (loss, gradient), (cpu_loss, cpu_gradient) = run_step(case, device), run_step(case, "cpu")
    assert loss == pytest.approx(cpu_loss, rel=1e-3)
    assert (gradient - cpu_gradient).norm() < 1e-2 * cpu_gradient.norm()
