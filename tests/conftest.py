import os
import shutil
import tempfile
from pathlib import Path

import helpers
import pytest
import torch
from hypothesis import settings

from hometune import common, linear

_cache_directory = tempfile.TemporaryDirectory(prefix="hometune-test-cache-")
os.environ["HOMETUNE_CACHE"] = _cache_directory.name

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--as-macos", action="store_true", help="hide espeak-ng, flite and oneDNN, and use a stub of say")


def pytest_configure(config):
    if config.getoption("--as-macos"):
        directory = helpers.write_say_stub(Path(_cache_directory.name, "bin"))
        for path in [path for entry in os.get_exec_path() for path in Path(entry).glob("*")]:
            if path.name not in ("espeak-ng", "flite") and not (directory / path.name).exists(follow_symlinks=False):
                (directory / path.name).symlink_to(path)
        os.environ["PATH"] = str(directory)
        torch.backends.mkldnn.enabled, torch.backends.mkldnn.is_available = False, lambda: False
        linear.PREFERS_ONEDNN = linear.HAS_ONEDNN = False
        assert shutil.which("say") and not shutil.which("espeak-ng")


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_directory():
    directory = helpers.ROOT.parent / "shared" / "real"
    if not directory.is_dir():
        pytest.skip("the real recordings are not available")
    return directory


@pytest.fixture
def stub_tts(monkeypatch):
    helpers.install_tts_stub(monkeypatch)


@pytest.fixture
def float32_only(monkeypatch):
    monkeypatch.setattr(common, "get_compute_dtype", lambda device: torch.float32)


@pytest.fixture(scope="session")
def whisper():
    from hometune.whisper import model

    return model.load_model(model.load_processor("openai/whisper-tiny.en"), torch.device("cpu"))


@pytest.fixture(scope="session")
def speech_clips():
    from hometune.data import synthesis

    texts = ["The kettle boiled while I was on the phone.", "We ran out of milk again this morning."]
    return synthesis.synthesize_clips(
        [common.SynthesisRequest(text, helpers.PIPER_VOICE, kind="name") for text in texts]
    )


@pytest.fixture(scope="session")
def tiny_whisper_directory(tmp_path_factory, whisper):
    """Whisper's real tokenizer with a few random weights."""
    model = helpers.create_random_whisper(vocab_size=51864, d_model=16, decoder_start_token_id=50257)
    with torch.no_grad():  # It ends each output at once; random weights would run on for 448 tokens.
        model.model.decoder.layer_norm.bias[0] = 10
        model.proj_out.weight[50256, 0] = 0.5
    model.generation_config = whisper.generation_config
    directory = tmp_path_factory.mktemp("models") / "tiny-whisper"
    model.save_pretrained(directory)
    whisper.processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_parakeet_directory(tmp_path_factory):
    from hometune.parakeet import model

    directory = tmp_path_factory.mktemp("models") / "tiny-parakeet"
    helpers.create_random_parakeet(8193).save_pretrained(directory)
    model.load_processor("nvidia/parakeet-tdt-0.6b-v3").processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def parakeet(tiny_parakeet_directory):
    from hometune.parakeet import model

    return model.load_model(model.load_processor(str(tiny_parakeet_directory)), torch.device("cpu"))
