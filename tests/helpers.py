import json
import re
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import soundfile
import torch

import hometune
from hometune import cli, common
from hometune.common import SAMPLE_RATE

ROOT = Path(__file__).parents[1]
WORDS = "red green blue black white brown pink grey gold tan cat dog hen fox owl bee ant elk yak ram".split()
PIPER_VOICE = common.Voice("piper", "en_US-john-medium")


def run_cli(*arguments):
    return cli.main(list(map(str, arguments)))


def run_doc_example(page, marker, run_directory):
    """Execute the code example of a docs page that contains `marker`, on a run directory."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    (example,) = [example for example in examples if marker in example]
    exec(example.replace("RUN/", f"{run_directory}/"), {})


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text(encoding="utf-8"))


def make_noise(seed, seconds=1.0):
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * SAMPLE_RATE)).astype(np.float32)


def write_noise(path, seed, seconds=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, make_noise(seed, seconds), SAMPLE_RATE)
    return path


def make_clip(text="Hello there.", seed=0, seconds=1.0, speaker="a", kind="", synthetic=False, language="en"):
    key, load = f"{seed:x}{round(seconds * 1000):08x}", lambda: make_noise(seed, seconds)
    return common.Clip(text, speaker, f"{text} {seed}", kind, seconds, key, f"clip {seed}", load, synthetic, language)


def write_recordings(directory, speakers, clips_per_speaker=6, seed=0):
    """Write a manifest in which every clip has its own audio and its own phrase."""
    lines = ["file_name,text,speaker"]
    for index, speaker in enumerate([speaker for speaker in speakers for _ in range(clips_per_speaker)], seed):
        write_noise(directory / f"{index}.wav", index)
        lines.append(f"{index}.wav,{WORDS[index % 20].title()} {WORDS[index // 20 % 20]}.,{speaker}")
    (directory / "metadata.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory


def write_say_stub(directory):
    directory.mkdir(exist_ok=True)
    (directory / "say").write_text(f"#!{sys.executable} -IS\n" + (ROOT / "tests" / "say_stub.py").read_text())
    (directory / "say").chmod(0o755)
    return directory


def synthesize_tones(text, voice, rate=1.0, pitch=1.0, seed=0):
    """One 70 ms tone per letter, so that a small model can tell texts apart."""
    frequencies = [pitch * (200 + 130 * (ord(letter) % 23)) for letter in text.lower() if letter.isalnum()][:40]
    waveform = 0.5 * np.sin(2 * np.pi * np.repeat(frequencies, round(1120 / rate)).cumsum() / SAMPLE_RATE)
    noise = np.random.default_rng(int(common.compute_hash(text, voice, seed), 16)).normal(0, 0.01, len(waveform))
    return (waveform + noise).astype(np.float32)


def install_tts_stub(monkeypatch):
    monkeypatch.setattr(common, "list_voices", lambda *_, **__: [common.Voice("stub", f"v{n}") for n in range(10)])
    monkeypatch.setattr(common, "synthesize_speech", synthesize_tones)


def randomize_adapters(model, std=0.1):
    for layer in common.get_lora_layers(model).values():
        layer.lora_B.weight.data.copy_(torch.randn(layer.lora_B.weight.shape) * std)


def create_random_whisper(**options):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
    defaults = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    return WhisperForConditionalGeneration(WhisperConfig(**defaults | options)).eval()


def create_random_parakeet(vocabulary_size):
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    encoder = {"hidden_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2, "intermediate_size": 32}
    encoder |= {"num_mel_bins": 128, "subsampling_conv_channels": 4, "scale_input": False, "initializer_range": 0.2}
    blank = vocabulary_size - 1
    options = {"vocab_size": vocabulary_size, "blank_token_id": blank, "decoder_hidden_size": 16}
    torch.manual_seed(0)
    model = ParakeetForTDT(ParakeetTDTConfig(encoder_config=encoder, initializer_range=0.2, **options))
    model.eval().requires_grad_(False)
    for layer in model.encoder.layers:
        layer.conv.norm.running_mean.normal_(std=0.1)
        layer.conv.norm.running_var.uniform_(0.5, 2)
    model.decoder.embedding.weight[blank] = 0
    model.joint.head.bias[vocabulary_size] = -5  # Duration 0 is unlikely, so decoding is short.
    model.generation_config.update(decoder_start_token_id=blank, suppress_tokens=list(range(blank + 1, blank + 6)))
    return model


def create_offline_parakeet(device):
    """It needs no download: each character is a token."""
    from transformers import ParakeetFeatureExtractor

    from hometune.parakeet.model import Parakeet

    subwords = SimpleNamespace(tokenize=lambda word: [SimpleNamespace(id=3 + ord(letter) % 17) for letter in word])
    tokenizer = SimpleNamespace(backend_tokenizer=SimpleNamespace(model=subwords))
    processor = SimpleNamespace(
        feature_extractor=ParakeetFeatureExtractor(128), tokenizer=tokenizer, decode=lambda tokens, **_: str(tokens)
    )
    parakeet = Parakeet("tiny", processor, model=hometune.accelerate(create_random_parakeet(21).to(device)))
    vars(parakeet)["key"] = str(uuid.uuid4())
    return parakeet


def transcribe_with_stock_parakeet(directory, waveforms):
    from transformers import AutoProcessor, ParakeetForTDT

    processor, model = AutoProcessor.from_pretrained(directory), ParakeetForTDT.from_pretrained(directory)
    outputs = [model.generate(**processor(waveform, sampling_rate=SAMPLE_RATE)).sequences[0] for waveform in waveforms]
    return [processor.decode(tokens, skip_special_tokens=True).strip() for tokens in outputs]
