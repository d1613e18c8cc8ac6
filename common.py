"""Helpers that the four scripts share: LoRA, held-out splits, WER, TTS, augmentation, training and tables.

Copy this file next to a script. Audio is mono float32 at 16 kHz throughout.
"""

import argparse
import copy
import functools
import hashlib
import importlib.util
import json
import math
import os
import platform
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub.constants
import jiwer
import numpy as np
import rich.console
import rich.table
import safetensors.torch
import scipy.special
import soundfile
import torch
import torchaudio.functional
from torch import Tensor, nn
from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

SAMPLE_RATE = 16_000
RUN_FORMAT = 1
RUNS_DIRECTORY = Path("results", "runs")
WER_MARGIN = 1.5  # points by which general-domain WER may rise
VERIFIED_BFLOAT16_DEVICES = {"cpu"} if torch.cpu._is_avx512_bf16_supported() else set()
# The hub's HTTP client raises OverflowError if a configured timeout exceeds 24 days.
huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 1_000_000)
map_in_threads = functools.partial(thread_map, max_workers=os.process_cpu_count(), leave=False, disable=None)


class InputError(Exception):
    """An error that the user can correct. It is shown as one message, with exit code 2."""


def compute_hash(*parts: object) -> str:
    """Return 32 hex digits of the SHA-256 of bytes and JSON-serializable values."""
    encoded = (p if isinstance(p, bytes) else json.dumps(p, sort_keys=True, default=str).encode() for p in parts)
    return hashlib.sha256(b"".join(len(data).to_bytes(8, "little") + data for data in encoded)).hexdigest()[:32]


def strip_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def log(message: str) -> None:
    print(strip_control_characters(message), file=sys.stderr)


# ---------------------------------------------------------------------------- LoRA and weight interpolation

PEFT_PREFIX = "base_model.model."


class LoRA(nn.Module):
    """A frozen Linear or Conv2d plus a low-rank update: base(x) + lora_scale * alpha / rank * B(A(x))."""

    def __init__(self, base: nn.Linear | nn.Conv2d, rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.rank, self.alpha, self.lora_scale = base, rank, alpha, 1.0
        self.lora_A: nn.Linear | nn.Conv2d
        self.lora_B: nn.Linear | nn.Conv2d
        if isinstance(base, nn.Linear):
            self.lora_A = nn.Linear(base.in_features, rank, bias=False)
            self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        else:  # A has the receptive field of the base convolution; B is pointwise.
            geometry = {name: getattr(base, name) for name in ("kernel_size", "stride", "padding", "dilation")}
            self.lora_A = nn.Conv2d(base.in_channels, rank, **geometry, padding_mode=base.padding_mode, bias=False)
            self.lora_B = nn.Conv2d(rank, base.out_channels, 1, bias=False)
        nn.init.zeros_(self.lora_B.weight)  # The update starts at zero.
        self.to(base.weight.device)

    def compute_update(self, lora_scale: float = 1.0) -> Tensor:
        """Return the scaled B @ A, in the shape of the base weight."""
        update = self.lora_B.weight.flatten(1) @ self.lora_A.weight.flatten(1)
        return lora_scale * self.alpha / self.rank * update.view(self.base.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.base, nn.Conv2d) and self.base.weight.numel() < 100_000:
            merged = self.base.weight + self.compute_update(self.lora_scale)  # Cheaper than two more convolutions.
            return self.base._conv_forward(x, merged, self.base.bias)
        return self.base(x) + self.lora_B(self.lora_A(x) * (self.lora_scale * self.alpha / self.rank))


def get_lora_layers(model: nn.Module) -> dict[str, LoRA]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoRA)}


def add_lora(model: nn.Module, pattern: str, rank: int, alpha: float | None = None) -> None:
    """Freeze `model`, and add LoRA to each Linear and ungrouped Conv2d whose full name matches `pattern`."""
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Conv2d) and re.fullmatch(pattern, name):
            if getattr(module, "groups", 1) != 1:
                raise ValueError(f"{name} has groups={module.groups}; LoRA needs groups=1")
            model.set_submodule(name, LoRA(module, rank, alpha or rank))
    if not get_lora_layers(model):
        raise ValueError(f"no Linear or Conv2d matches {pattern!r}")


def set_lora_strength(model: nn.Module, strength: float) -> None:
    """Set the LoRA scale: 0 is the base model, 1 is as trained, and values between interpolate the weights."""
    for layer in get_lora_layers(model).values():
        layer.lora_scale = strength


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Merge each adapter into its layer at the current LoRA scale, which leaves a stock model."""
    for name, layer in get_lora_layers(model).items():
        layer.base.weight = nn.Parameter(layer.base.weight + layer.compute_update(layer.lora_scale), False)
        model.set_submodule(name, layer.base)


def save_lora(model: nn.Module, directory: Path, base_name: str = "") -> None:
    """Write the adapter, at its current LoRA scale, in the layout that PEFT loads."""
    layers = get_lora_layers(model)
    first = next(iter(layers.values()))
    config: dict = {"peft_type": "LORA", "base_model_name_or_path": base_name, "target_modules": list(layers)}
    config |= {"r": first.rank, "lora_alpha": first.alpha * first.lora_scale}
    weights = {PEFT_PREFIX + name: value for name, value in model.state_dict().items() if "lora_" in name}
    directory.mkdir(exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
    save_tensors(directory / "adapter_model.safetensors", weights)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    safetensors.torch.save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, path)


def interpolate_weights(base: Mapping[str, Tensor], tuned: Mapping[str, Tensor], alpha: float) -> dict[str, Tensor]:
    """Return (1 - alpha) * base + alpha * tuned for each tensor of `tuned`, as in WiSE-FT."""
    return {name: torch.lerp(base[name], value, alpha) for name, value in tuned.items()}


def clone_with_shared_weights(model: nn.Module, replacements: Mapping[str, Tensor] | None = None) -> Any:
    """Return frozen copies of the modules around the same tensors, except the parameters named in `replacements`."""
    tensors = dict(model.named_parameters())
    values = tensors | dict(replacements or {})
    return copy.deepcopy(model, {id(tensors[name]): nn.Parameter(values[name].data, False) for name in tensors})


# ---------------------------------------------------------------------------------------- Clips and splits


@dataclass(frozen=True)
class Clip:
    """One utterance. `load()` returns its waveform."""

    text: str
    speaker: str  # empty if unknown
    phrase: str  # equal for clips of one sentence template
    kind: str
    seconds: float
    key: str  # hash of the waveform
    origin: str  # file and row, or voice
    load: Callable[[], np.ndarray] = field(compare=False, repr=False)
    synthetic: bool = False
    language: str = "en"
    source: dict = field(default_factory=dict, compare=False, repr=False)  # arguments that recreate the waveform


class Splits[Item](NamedTuple):
    train: list[Item]
    development: list[Item]
    test: list[Item]


def assign_splits(labels: Iterable[str], development: float, test: float, seed: int) -> dict[str, int]:
    """Map each distinct label to a split index: 0 train, 1 development, 2 test. The fractions round up."""
    shuffled = sorted(set(labels))
    random.Random(seed).shuffle(shuffled)
    test_count = min(math.ceil(test * len(shuffled)), len(shuffled) - 1)
    development_count = min(math.ceil(development * len(shuffled)), len(shuffled) - 1 - test_count)
    return dict(zip(shuffled, [2] * test_count + [1] * development_count + [0] * len(shuffled), strict=False))


def split_by_phrase(allowed_splits: Sequence[Sequence[int]], phrases: Sequence[str], seed: int) -> Splits[int]:
    """Assign each phrase to one split, and return the indices of its clips that are allowed in that split."""
    options = defaultdict[str, set[int]](set)
    for allowed, phrase in zip(allowed_splits, phrases, strict=True):
        options[phrase].update(allowed)
    split_index: dict[str, int] = {}
    for group in {tuple(sorted(choices)) for choices in options.values()}:
        members = [phrase for phrase, choices in options.items() if choices == set(group)]
        assigned = assign_splits(members, 0.1 if 1 in group else 0, 0.2 if 2 in group else 0, seed)
        split_index |= {phrase: index if index in group else group[-1] for phrase, index in assigned.items()}
    splits = Splits[int]([], [], [])
    for index, (allowed, phrase) in enumerate(zip(allowed_splits, phrases, strict=True)):
        if split_index[phrase] in allowed:
            splits[split_index[phrase]].append(index)
    return splits


def held_out_split(
    speakers: Sequence[str], phrases: Sequence[str], development: float = 0.1, test: float = 0.2, seed: int = 0
) -> Splits[int]:
    """Return clip indices of three splits that share no speaker and no phrase. The fractions are of the speakers."""
    split_index = assign_splits(speakers, development, test, seed)
    return split_by_phrase([[split_index[speaker]] for speaker in speakers], phrases, seed)


# ----------------------------------------------------------------------------- WER and confidence intervals

MIN_BOOTSTRAP_SPEAKERS = 8
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to CJK
Hypotheses = Mapping[Clip, str]
CountEvents = Callable[[Clip, str], tuple[int, int]]  # (clip, hypothesis) -> (events, opportunities)


def fold_case(text: str, language: str = "") -> str:
    """Lowercase `text`. In Turkish and Azerbaijani, the lowercase of I is dotless."""
    return (text.replace("I", "ı") if language in ("tr", "az") else text).replace("İ", "i").lower()


def split_words(text: str, language: str = "") -> list[str]:
    """Fold case, punctuation and ё/е. In scripts without spaces each character is a word, so WER becomes CER."""
    text = fold_case(unicodedata.normalize("NFKC", text), language).replace("ё", "е").replace("’", "'")
    text = "".join(c if unicodedata.category(c)[0] in "LMN" or c in "'.,:" else " " for c in text)
    text = re.sub(r"(?<!\d)[.,:]|[.,:](?!\d)|(?<!\w)'|'(?!\w)", " ", text)  # "2.5" and "it's" stay whole.
    return re.sub(f"[{UNSPACED_SCRIPTS}]", r" \g<0> ", text).split()


def word_errors(reference: str, hypothesis: str, language: str = "") -> tuple[int, int]:
    """Return (substitutions + deletions + insertions, reference word count)."""
    expected, actual = split_words(reference, language), split_words(hypothesis, language)
    result = jiwer.process_words(" ".join(expected), " ".join(actual))
    return result.substitutions + result.deletions + result.insertions, len(expected)


def count_word_errors(clip: Clip, hypothesis: str) -> tuple[int, int]:
    return word_errors(clip.text, hypothesis, clip.language)


@dataclass(frozen=True)
class Estimate:
    """count / total in percent, with a 95% confidence interval."""

    value: float
    low: float
    high: float
    count: int = 0
    total: int = 1

    @property
    def is_significant(self) -> bool:
        return not self.low <= 0 <= self.high

    def exceeds(self, margin: float) -> bool:
        return self.is_significant and self.value > margin


def bootstrap_interval(counts: Sequence[int], totals: Sequence[int], groups: Sequence[object]) -> tuple[float, float]:
    """Return a 95% cluster bootstrap interval of sum(counts) / sum(totals), resampling whole groups."""
    group_indices = np.unique(np.array(groups), return_inverse=True)[1]
    group_counts, group_totals = np.bincount(group_indices, counts), np.bincount(group_indices, totals)
    size, rate, rng = len(group_counts), sum(counts) / sum(totals), np.random.default_rng(0)
    if size < 2:
        return min(-1.0, rate), max(1.0, rate)
    draws = (rng.integers(size, size=(100, size)) for _ in range(40))
    rates = np.concatenate([group_counts[draw].sum(1) / np.maximum(group_totals[draw].sum(1), 1) for draw in draws])
    # Expanded percentile interval: with few groups, widen the quantiles as Student's t does.
    deviations = scipy.special.stdtrit(size - 1, 0.975) * math.sqrt(size / (size - 1))
    low, high = np.quantile(rates, scipy.special.ndtr([-deviations, deviations]))
    return float(min(low, rate - deviations * rates.std())), float(max(high, rate + deviations * rates.std()))


def estimate_rate(counts: Sequence[int], totals: Sequence[int] = (), groups: Sequence[object] = ()) -> Estimate:
    """Estimate sum(counts) / sum(totals). By default each item is one independent trial."""
    totals = totals or [1] * len(counts)
    count, total = sum(counts), sum(totals)
    if not total:
        return Estimate(0.0, 0.0, 100.0, count, 0)
    low, high = bootstrap_interval(counts, totals, groups or range(len(counts)))
    if count <= total:  # The bootstrap has zero width at 0% and 100%; the Wilson interval does not.
        center = (count + 1.92) / (total + 3.84)
        half_width = 1.96 * math.sqrt(count * (total - count) / total + 0.96) / (total + 3.84)
        low, high = min(low, center - half_width), max(high, center + half_width)
    limit = 1 if np.less_equal(counts, totals).all() else math.inf  # Only insertions exceed 100%.
    value = 100 * count / total
    return Estimate(value, min(value, 100 * max(low, 0)), max(value, 100 * min(high, limit)), count, total)


def estimate_change(
    after: Sequence[int], before: Sequence[int], totals: Sequence[int], groups: Sequence[object] = ()
) -> Estimate:
    """Estimate the paired change of a rate, in percentage points, between two models on the same items."""
    changes = np.subtract(after, before).tolist()
    count, total = sum(changes), sum(totals)
    if not total:
        return Estimate(0.0, -100.0, 100.0, count, 0)
    low, high = bootstrap_interval(changes, totals, groups or range(len(changes)))
    low, high = min(low, (count - 3) / total), max(high, (count + 3) / total)  # rule of three
    limit = 1 if np.less_equal([after, before], totals).all() else math.inf
    return Estimate(100 * count / total, 100 * max(low, -limit), 100 * min(high, limit), count, total)


def get_bootstrap_groups(clips: Sequence[Clip]) -> tuple[str, list[str]]:
    """Errors of one speaker are correlated, so speakers are resampled if there are enough, and otherwise phrases."""
    unit = "speaker" if len({clip.speaker for clip in clips}) >= MIN_BOOTSTRAP_SPEAKERS else "phrase"
    return unit, [getattr(clip, unit) for clip in clips]


def measure_rate(clips: Sequence[Clip], hypotheses: Hypotheses, count: CountEvents = count_word_errors) -> Estimate:
    counts, totals = np.reshape([count(clip, hypotheses[clip]) for clip in clips], (-1, 2)).T.tolist()
    return estimate_rate(counts, totals, get_bootstrap_groups(clips)[1])


def measure_change(
    clips: Sequence[Clip], after: Hypotheses, before: Hypotheses, count: CountEvents = count_word_errors
) -> Estimate:
    rows = [(count(clip, after[clip])[0], *count(clip, before[clip])) for clip in clips]
    after_counts, before_counts, totals = np.reshape(rows, (-1, 3)).T.tolist()
    return estimate_change(after_counts, before_counts, totals, get_bootstrap_groups(clips)[1])


# -------------------------------------------------------------------------------------------- Text to speech

PIPER_MODELS = {  # model name -> number of its speakers to use
    "en": dict.fromkeys([f"en_US-{name}-medium" for name in ("ljspeech", "norman", "john", "kristin", "bryce")], 1)
    | {"en_GB-cori-high": 1, "en_US-libritts_r-medium": 12, "en_GB-vctk-medium": 8},
    "ru": dict.fromkeys([f"ru_RU-{name}-medium" for name in ("irina", "denis", "dmitri", "ruslan")], 1),
}
PIPER_CARRIERS = {"en_US-norman-medium": "And then he said this."}  # It garbles isolated words without one.
FLITE_VOICES = {"en": ["slt", "rms", "awb", "kal16"]}
ESPEAK_VOICES = {
    "en": "en-us en-gb+f3 en-gb-x-rp+m3 en-us+f2 en-gb-scotland+m2 en-us+klatt2 en-029+m4 en-gb+f4 en-us+m7 "
    "en-gb-x-gbclan+m1 en-us+f5 en-gb+m6 en-us+Annie en-gb-x-rp+linda en-us+edward en-gb+steph en-us+Andy".split(),
    # The ten variants with Parakeet's lowest WER (bench/choose_voices.py), then five more female ones.
    "ru": [f"ru+{name}" for name in "m4 m6 m1 f3 edward f5 m5 klatt adam m2 f1 f2 f4 Annie linda".split()],
}
# Natural macOS voices. Novelty voices have localized names, and the Eloquence voices are one formant synthesizer.
SAY_VOICES = (
    "Agnes Alex Allison Aman Ava Bruce Daniel Evan Fiona Isha Jamie Joelle Karen Kate Katya Lee Matilda Milena Moira "
    "Nathan Nicky Noelle Oliver Rishi Samantha Sangeeta Serena Stephanie Susan Tara Tessa Tom Veena Vicki Yuri Zoe"
).split()
TTS_TIMEOUT_SECONDS = 60
piper_lock = threading.Lock()


class Voice(NamedTuple):
    engine: str  # piper, say, flite or espeak-ng
    name: str
    speaker_id: int = 0  # in a multi-speaker Piper model

    @property
    def speaker(self) -> str:
        """Variants of one `say` voice, such as "Samantha (Enhanced)", are one speaker."""
        return f"{self.engine}:{self.name.split(' (')[0]}" + (f"#{self.speaker_id}" if self.speaker_id else "")

    @property
    def is_formant(self) -> bool:
        return self.engine == "espeak-ng"

    @property
    def is_slow(self) -> bool:
        return self.name.endswith("-high")


@dataclass(frozen=True)
class SynthesisRequest:
    text: str
    voice: Voice
    phrase: str = ""
    kind: str = ""
    tts_text: str = ""  # replaces `text` as the synthesizer's input
    rate: float = 1.0  # above 1 is faster
    pitch: float = 1.0  # scales pitch and formants at a constant rate
    seed: int = 0  # of Piper's noise
    language: str = "en"


def run_tts_command(*command: str) -> str:
    try:
        options: dict = {"stdin": subprocess.DEVNULL, "errors": "replace", "timeout": TTS_TIMEOUT_SECONDS}
        return subprocess.run(command, capture_output=True, check=True, **options).stdout
    except subprocess.SubprocessError as error:
        raise InputError(f"{error} {getattr(error, 'stderr', None) or ''}") from error


def download_piper_model(name: str) -> list[str]:
    """Return the paths of the ONNX file and its config. A cached file is used without a request."""
    locale, speaker, quality = name.split("-")
    files = [f"{locale[:2]}/{locale}/{speaker}/{quality}/{name}{suffix}" for suffix in (".onnx", ".onnx.json")]
    cached = {file: huggingface_hub.try_to_load_from_cache("rhasspy/piper-voices", file) for file in files}
    download = functools.partial(huggingface_hub.hf_hub_download, "rhasspy/piper-voices")
    return [path if isinstance(path, str) else download(file) for file, path in cached.items()]


def list_voices(language: str, min_count: int = 1) -> list[Voice]:
    """Return one voice for each speaker of `language` on this machine, the most natural engines first."""
    voices = []
    for name, speaker_count in PIPER_MODELS.get(language, {}).items():
        try:
            download_piper_model(name)
            voices += [Voice("piper", name, speaker_id) for speaker_id in range(speaker_count)]
        except Exception as error:  # The errors of the hub and of its HTTP client share no other base class.
            log(f"Skipping the Piper voice {name}: the download failed ({type(error).__name__}).")
    if shutil.which("say"):
        names = re.findall(rf"(?m)^(.+?)\s+{re.escape(language)}[_-]\w+\s+#", run_tts_command("say", "-v", "?"))
        voices += {name.split()[0]: Voice("say", name) for name in names if name.split()[0] in SAY_VOICES}.values()
    for engine, catalog in {"flite": FLITE_VOICES, "espeak-ng": ESPEAK_VOICES}.items():
        voices += [Voice(engine, name) for name in catalog.get(language, []) if shutil.which(engine)]
    if len(voices) < min_count:
        advice = "Connect once to download Piper's voices, or install espeak-ng with brew or apt."
        raise InputError(f"Found {len(voices)} voices for '{language}'; expected at least {min_count}. {advice}")
    return voices


def split_voices(voices: Sequence[Voice], train: int, development: int, test: int) -> Splits[Voice]:
    """Return disjoint splits of at most these sizes. Test and train alternate among the most natural voices."""
    fast = [voice for voice in voices if not voice.is_slow]
    natural = [voice for voice in fast if not voice.is_formant]
    candidates = natural if len(natural) >= 4 else fast
    test_voices = candidates[1::2][: min(test, max(2, len(candidates) // 3))]
    spare = [voice for voice in voices if voice.is_slow] + [v for v in reversed(candidates) if v not in test_voices]
    development_voices = spare[: min(development, max(1, len(candidates) // 4))]
    train_voices = [voice for voice in fast if voice not in test_voices + development_voices]
    return Splits(train_voices[:train], development_voices, test_voices)


def cycle_shuffled[Item](items: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    while items:
        yield from rng.sample(items, len(items))


def sample_prosody(voices: Sequence[Voice], is_training: bool, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yield voice, rate and pitch for requests. Natural voices get four fifths; pitch varies in training only."""
    natural_count = sum(not voice.is_formant for voice in voices)
    weight = max(1, round(4 * (len(voices) - natural_count) / max(natural_count, 1)))
    for voice in cycle_shuffled([v for v in voices for _ in range(1 if v.is_formant else weight)], rng):
        pitch = rng.choice([0.85, 0.92, 1.0, 1.08, 1.16, 1.25]) if is_training else 1.0
        rate = rng.choice([0.9, 1.0, 1.1, 1.2] if is_training else [0.9, 1.0, 1.1])
        yield {"voice": voice, "rate": rate, "pitch": pitch}


@functools.lru_cache(maxsize=3)
def load_piper_voice(name: str) -> Any:
    """Load a Piper (GPL-3) voice with its random noise turned into a graph input, so synthesis is deterministic."""
    import onnx
    import onnxruntime
    import piper_tts.patch_voice_with_alignment

    model_path, config_path = download_piper_model(name)
    model = onnx.load(model_path)
    piper_tts.patch_voice_with_alignment.add_alignment_output(model)
    graph = model.graph
    graph.input.append(onnx.helper.make_tensor_value_info("noise", onnx.TensorProto.FLOAT, [1, None, None]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, np.int64), "noise_start"))
    for node in [node for node in graph.node if node.op_type == "RandomNormalLike"]:
        shape = f"{node.output[0]}_shape"
        graph.node.append(onnx.helper.make_node("Shape", node.input, [shape]))
        node.CopyFrom(onnx.helper.make_node("Slice", ["noise", "noise_start", shape], node.output))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False  # Clips run in parallel instead.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return piper_tts.PiperVoice(session, piper_tts.PiperConfig.from_dict(json.loads(Path(config_path).read_bytes())))


def synthesize_with_piper(text: str, voice: Voice, rate: float, seed: int) -> tuple[np.ndarray, int]:
    with piper_lock:
        piper = load_piper_voice(voice.name)
    carrier = PIPER_CARRIERS.get(voice.name, "") if len(text.split()) <= 2 or len(text) <= 12 else ""
    prefix, phonemes = ([p for part in piper.phonemize(words) for p in [*part, " "]] for words in (carrier, text))
    config, ids = piper.config, piper.phonemes_to_ids([*prefix, *phonemes[:-1]])
    rng = np.random.default_rng(int(compute_hash(text, voice.speaker, rate, seed), 16))
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([config.noise_scale, config.length_scale / rate, config.noise_w_scale], np.float32),
        "noise": np.tile(rng.standard_normal((1, 192, 512), np.float32), len(ids) // 32 + 2),
    } | ({"sid": np.array([voice.speaker_id])} if config.num_speakers > 1 else {})
    waveform, frames_per_id = (output.ravel() for output in piper.session.run(None, inputs))
    start = round(frames_per_id[: 2 * len(prefix)].sum() * config.hop_length)  # A phoneme has two ids.
    return waveform[start:], config.sample_rate


def synthesize_with_command(text: str, voice: Voice, rate: float, _seed: int) -> tuple[np.ndarray, int]:
    with tempfile.TemporaryDirectory() as directory:
        text_path, wav_path = Path(directory, "text.txt"), Path(directory, "speech.wav")
        text_path.write_text(text + "\n", encoding="utf-8")  # In a file, a leading "-" is not an option.
        options = {
            "say": ["-v", voice.name, "-r", str(round(175 * rate)), "--data-format=LEI16@16000", "-o"],
            "espeak-ng": ["-v", voice.name, "-s", str(round(175 * rate)), "-b", "1", "-w"],
            "flite": ["-voice", voice.name, "--setf", f"duration_stretch={1 / rate:.3f}", "-o"],
        }
        run_tts_command(voice.engine, *options[voice.engine], str(wav_path), "-f", str(text_path))
        return soundfile.read(wav_path, dtype="float32")


def resample(waveform: np.ndarray, source_rate: int, target_rate: int) -> np.ndarray:
    return torchaudio.functional.resample(torch.from_numpy(waveform), source_rate, target_rate).numpy()


def trim_silence(waveform: np.ndarray, top_db: float = 40) -> np.ndarray:
    import librosa

    return librosa.effects.trim(waveform, top_db=top_db, frame_length=640, hop_length=320)[0]


def synthesize_speech(text: str, voice: Voice, rate: float = 1.0, pitch: float = 1.0, seed: int = 0) -> np.ndarray:
    """Return the waveform of `text`, trimmed and peak-normalized. See SynthesisRequest for the parameters."""
    words = " ".join(re.sub(r"[\[\]\x00-\x1f]", " ", text).split())  # The engines execute [[...]] as commands.
    synthesize = synthesize_with_piper if voice.engine == "piper" else synthesize_with_command
    waveform, sample_rate = synthesize(words, voice, rate / pitch, seed)
    if np.abs(waveform).max(initial=0) < 1e-3:
        raise InputError(f"The voice {voice.speaker} is silent for {text!r}. Spell it as it sounds.")
    waveform = trim_silence(resample(resample(waveform, sample_rate, SAMPLE_RATE), round(100 * pitch), 100))
    return waveform * (0.7 / np.abs(waveform).max())


def synthesize_clips(requests: Sequence[SynthesisRequest], synthesize: Callable | None = None) -> list[Clip]:
    """Return a clip for each request. `synthesize` is a memoized `synthesize_speech`, by default in memory."""
    memoized = synthesize or functools.cache(synthesize_speech)

    def make_clip(request: SynthesisRequest) -> Clip:
        text, voice, prosody = request.tts_text or request.text, request.voice, (request.rate, request.pitch)
        load = functools.partial(memoized, text, voice, *prosody, request.seed)
        waveform, source = load(), {"voice": voice, "spoken": text, "delivery": load.args[2:]}
        labels = (request.text, voice.speaker, request.phrase or request.text, request.kind)
        seconds, key = len(waveform) / SAMPLE_RATE, compute_hash(waveform.tobytes())
        return Clip(*labels, seconds, key, voice.speaker, load, True, request.language, source)

    ordered = sorted(set(requests), key=lambda request: request.voice)  # Each Piper model loads once.
    clips = dict(zip(ordered, map_in_threads(make_clip, ordered, desc="Synthesizing speech"), strict=True))
    load_piper_voice.cache_clear()
    return [clips[request] for request in requests]


def phonemize(words: Iterable[str], language: str) -> list[str]:
    """Return the IPA of each word, without stress and length marks."""
    from piper_tts.phonemize_espeak import EspeakPhonemizer

    phonemizer, voice_name = EspeakPhonemizer(), {"en": "en-us"}.get(language, language)
    return [re.sub(r"[ˈˌː\W]", "", "".join(map("".join, phonemizer.phonemize(voice_name, word)))) for word in words]


# ---------------------------------------------------------------------------------------------- Augmentation


class Augmentation(NamedTuple):
    """Ranges from which each clip draws its acoustic conditions."""

    rt60_seconds: tuple[float, float]
    drr_db: tuple[float, float]  # direct-to-reverberant ratio
    snr_db: tuple[float, float]
    equalizer_db: float  # standard deviation of the microphone's gain per octave
    gain_db: tuple[float, float]


AUGMENTATIONS = {
    "mild": Augmentation((0.1, 0.4), (6, 20), (18, 40), 3, (-14, 0)),
    "strong": Augmentation((0.2, 0.8), (0, 12), (6, 22), 6, (-26, 0)),
}


def apply_random_equalizer(signal: np.ndarray, rng: np.random.Generator, std_db: float, slope_db: float = 0) -> Any:
    """Filter `signal` with a random gain per octave, plus a tilt of `slope_db` per octave."""
    gains_db, frequencies = rng.normal(0, std_db, 8) + slope_db * np.arange(8), 62.5 * 2.0 ** np.arange(8)
    response = np.interp(np.fft.rfftfreq(len(signal), 1 / SAMPLE_RATE), frequencies, 10 ** (gains_db / 20))
    return np.fft.irfft(np.fft.rfft(signal) * response.astype(np.float32))


def generate_noise(rng: np.random.Generator, sample_count: int) -> np.ndarray:
    """Return amplitude-modulated colored noise with an RMS of about 1."""
    size = 1 << max(sample_count, 2).bit_length()  # A power of two, for the FFT.
    noise = apply_random_equalizer(rng.standard_normal(size, np.float32), rng, 4, rng.uniform(-6, 0))
    knot_count = 2 + size // 8000
    noise = noise * np.interp(np.arange(size), np.linspace(0, size, knot_count), rng.uniform(0.5, 1, knot_count))
    return (noise / noise.std())[:sample_count].astype(np.float32)


def generate_rir(rng: np.random.Generator, ranges: Augmentation) -> np.ndarray:
    """Return a room impulse response: an impulse at sample 32, then exponentially decaying noise."""
    seconds = np.arange(16_384) / SAMPLE_RATE
    rir = rng.standard_normal(len(seconds)) * 10 ** (-3 * seconds / rng.uniform(*ranges.rt60_seconds))
    rir[:64] = 0
    rir *= 10 ** (-rng.uniform(*ranges.drr_db) / 20) / np.sqrt(np.square(rir).sum())
    rir[32] = 1  # Not at 0, because the zero-phase equalizer spreads it in both directions.
    return apply_random_equalizer(rir, rng, ranges.equalizer_db)[:-1024].astype(np.float32)


def augment_waveform(waveform: np.ndarray, level: str, seed: int) -> np.ndarray:
    """Apply reverberation, equalization, noise and gain. `level` is "off", "mild" or "strong"."""
    if level == "off" or not waveform.any():
        return waveform
    ranges, rng = AUGMENTATIONS[level], np.random.default_rng(seed)
    rir = generate_rir(rng, ranges)
    padded = np.pad(waveform, (0, -(len(waveform) + len(rir) - 1) % 16_384))  # The FFT size gets small factors.
    wet = torchaudio.functional.fftconvolve(torch.from_numpy(padded), torch.from_numpy(rir))[32 : 32 + len(waveform)]
    noise = torch.from_numpy(generate_noise(rng, len(wet)))
    noisy = torchaudio.functional.add_noise(wet, noise, torch.tensor(rng.uniform(*ranges.snr_db))).numpy()
    return noisy * np.float32(0.9 * 10 ** (rng.uniform(*ranges.gain_db) / 20) / np.abs(noisy).max())


# -------------------------------------------------------------------------------------------------- Training


def select_device(name: str | None = None) -> torch.device:
    available = {"mps": torch.backends.mps.is_available(), "cuda": torch.cuda.is_available(), "cpu": True}
    if name and not available[name]:
        raise InputError(f"--device {name} is not available on this machine.")
    return torch.device(name or next(kind for kind in available if available[kind]))


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, and otherwise float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if device.type in VERIFIED_BFLOAT16_DEVICES else torch.float32


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Mixed precision: matrix products in the compute dtype, trainable weights in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled and get_compute_dtype(device) == torch.bfloat16)


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def round_up(length: int, multiple: int) -> int:
    """Bucket a length, because MPS and oneDNN compile one kernel per tensor shape."""
    return -(-length // multiple) * multiple


def batch_by_length[Item](items: Iterable[Item], get_length: Callable[[Item], int], budget: int) -> list[list[Item]]:
    """Length bucketing: sort `items`, and cut them into batches whose padded size is at most `budget`."""
    batches: list[list[Item]] = []
    for item in sorted(items, key=get_length):
        if not batches or (len(batches[-1]) + 1) * get_length(item) > budget:
            batches.append([])
        batches[-1].append(item)
    return batches


class TensorCache(dict[str, Tensor]):
    """Outputs of frozen layers, kept in memory so that those layers run once."""

    def fetch(self, keys: Sequence[str], compute: Callable[[], Iterable[Tensor]]) -> list[Tensor]:
        """Return the tensor of each key. If any is missing, `compute` is called for all of them."""
        if not all(key in self for key in keys):
            self.update(zip(keys, (tensor.cpu() for tensor in compute()), strict=True))
        return [self[key] for key in keys]


@dataclass(frozen=True)
class Settings:
    """The flags of every script. `steps` and `lr` override the recipe's."""

    model: str = ""
    quick: bool = False
    steps: int | None = None
    lr: float | None = None
    device: str | None = None
    seed: int = 0
    out: Path | None = None
    command: Sequence[str] = ()
    resume: Callable | None = None  # a checkpointer: (label, optimizer, step_count, buffers) -> the remaining steps


def iterate_steps(
    label: str, optimizer: torch.optim.Optimizer, step_count: int, settings: Settings, buffers: Iterable[Tensor] = ()
) -> Iterator[int]:
    """Yield each step index, with the learning rate set (linear warmup and decay) and torch seeded from the step."""
    peak_rate, seed = optimizer.param_groups[0]["lr"], torch.initial_seed()
    steps = settings.resume(label, optimizer, step_count, list(buffers)) if settings.resume else range(step_count)
    log(f"Training {label}: {step_count} steps")
    for step in tqdm(steps, total=step_count, leave=False, disable=None):
        torch.manual_seed(seed * 1_000_003 % 2**31 + step)
        (group,) = optimizer.param_groups
        group["lr"] = peak_rate * min((step + 1) / max(1, step_count // 10), (step_count - step) / 0.9 / step_count, 1)
        yield step
        if step % 20 == 19 or step + 1 == step_count:  # Rarely, because it synchronizes with the GPU.
            check_finite(group["params"], step)
    torch.manual_seed(seed)


def check_finite(parameters: Iterable[Tensor], step: int) -> None:
    if not torch.stack([parameter.detach().sum() for parameter in parameters]).isfinite().all():
        raise InputError(f"Training diverged: the weights are not finite after step {step + 1}. Try a lower --lr.")


# ------------------------------------------------------------------------------- Tables and the run directory


class Cell(NamedTuple):
    summary: str  # for the terminal
    detail: str  # for results.md


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]  # of Cell or str
    notes: Sequence[str] = ()

    def get_rows(self, form: str = "detail") -> list[list[str]]:  # or "summary"
        return [[getattr(cell, form) if isinstance(cell, Cell) else cell for cell in row] for row in self.rows]


def format_estimate(estimate: Estimate, is_change: bool = False) -> Cell:
    if not estimate.total:
        return Cell("-", "-")
    numbers = (estimate.value, estimate.low, estimate.high)
    value, low, high = (f"{number:+.1f}" if is_change else f"{number:.1f}" for number in numbers)
    if is_change and estimate.is_significant:
        return Cell(f"{value}*", f"{value} ({low} to {high})")
    suffix = ", not significant" if is_change else f" {estimate.count}/{estimate.total}" if estimate.total > 1 else ""
    return Cell(value, f"{value} ({low} to {high}){suffix}")


@dataclass
class Report:
    tables: list[Table]
    headline: dict[str, float]
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # further keys of results.json
    decision: str = "not enough evidence"
    reasons: Sequence[str] = ("Only synthetic data was tested. The hometune command tests on real data.",)


def get_column_width(cells: Sequence[str]) -> int | None:
    """Short cells, such as numbers, are never broken, and their heading wraps. Longer text gets the remaining space."""
    width = max(map(len, [*cells[0].split(), *cells[1:], "-"]))
    return width if width <= 16 else None


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    for table in tables:
        rows = [list(map(strip_control_characters, row)) for row in [table.columns, *table.get_rows("summary")]]
        grid = rich.table.Table(box=None, pad_edge=False, padding=(0, 2, 0, 0))
        for column in zip(*rows, strict=True):
            grid.add_column(column[0], overflow="fold", width=get_column_width(column))
        for row in rows[1:]:
            grid.add_row(*row)
        console.print(f"\n{strip_control_characters(table.title)}", style="bold")
        console.print(grid, *map(strip_control_characters, table.notes), sep="\n")
    console.print("", *map(strip_control_characters, notes), sep="\n")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$]|^#)", r"\\\1", " ".join(strip_control_characters(text).split()))


def format_markdown(table: Table) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.get_rows()]
    grid = "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n\n".join([f"## {escape_markdown(table.title)}", grid, *map(escape_markdown, table.notes)])


def describe_machine(device: torch.device) -> str:
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper()
    processor, dtype = torch.cpu.get_capabilities()["cpu_name"], str(get_compute_dtype(device)).removeprefix("torch.")
    return f"{platform.system()}, {processor}, {torch.get_num_threads()} threads, {name}, {dtype}"


def write_results(directory: Path, script: str, settings: Settings, report: Report, timings: dict[str, float]) -> None:
    """Write results.md and results.json in run directory format 1, and print the report."""
    command, machine = shlex.join(settings.command), describe_machine(select_device(settings.device))
    notes = [*(["A --quick run, with less data and fewer steps."] if settings.quick else []), *report.notes]
    results = {
        "format": RUN_FORMAT,
        "script": script,
        "command": command,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in ("torch", "transformers")},
        "machine": machine,
        "seed": settings.seed,
        "voices": [],
        **report.details,
        "timings": {stage: round(seconds, 1) for stage, seconds in timings.items()},
        "notes": notes,
        "tables": [t._asdict() | {"rows": t.get_rows(), "summary": t.get_rows("summary")} for t in report.tables],
        "verdict": {"decision": report.decision, "reasons": report.reasons},
        "headline": {name: round(value, 2) for name, value in report.headline.items()},
    }
    timing_rows = [[stage, f"{seconds:.0f}"] for stage, seconds in timings.items()]
    tables = [*report.tables, Table("Run time", ["stage", "seconds"], timing_rows, [f"{command} on {machine}."])]
    parts = [f"# {script}", "Cells show a percentage, its 95% interval and its count. Changes are paired, in points."]
    parts += [*map(escape_markdown, notes), *map(format_markdown, tables)]
    parts += [f"![{path.stem}]({path.name})" for path in sorted(directory.glob("*.png"))]
    parts += [f"## Verdict: {report.decision}", "".join(f"- {escape_markdown(line)}\n" for line in report.reasons)]
    (directory / "results.md").write_text("\n\n".join(parts), encoding="utf-8")
    (directory / "results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False), encoding="utf-8")


def parse_number(number_type: type, minimum: float, text: str) -> Any:
    if not minimum <= number_type(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a number from {minimum} to 2**31, not {text}")
    return number_type(text)


def add_shared_flags(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument("--quick", action="store_true", help="the same code on less data and fewer steps")
    parser.add_argument("--model", default=model, metavar="ID_OR_DIR", help="base model (default: %(default)s)")
    parser.add_argument("--steps", type=lambda text: parse_number(int, 1, text), help="default: by dataset size")
    parser.add_argument("--lr", type=lambda text: parse_number(float, 1e-12, text), help="peak learning rate")
    parser.add_argument("--device", choices=["mps", "cuda", "cpu"], help="default: the first that is available")
    parser.add_argument("--seed", type=lambda text: parse_number(int, 0, text), default=0, help="default: 0")
    parser.add_argument("--out", type=Path, metavar="DIR", help="run directory (default: under results/runs/)")


def run_script(script: str, run_experiment: Callable[[Settings, Path], Report], model: str = "") -> None:
    """The entry point of a script. Flags that it lacks are passed to the hometune package."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, allow_abbrev=False)
    add_shared_flags(parser, model)
    arguments, other_flags = parser.parse_known_args()
    if other_flags and not importlib.util.find_spec("hometune"):
        parser.error(f"{other_flags[0]} needs the hometune package: run `pip install .` in a clone of its repository")
    if other_flags:
        sys.exit(importlib.import_module("hometune.cli").main([script.split("_")[0], *sys.argv[1:]]))
    settings, start_time = Settings(**vars(arguments), command=[f"{script}.py", *sys.argv[1:]]), time.monotonic()
    directory = settings.out or RUNS_DIRECTORY / f"{script}-{time.strftime('%Y%m%d-%H%M%S')}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise InputError(f"{directory} is not empty. Choose a new directory for --out.")
        torch.manual_seed(settings.seed)
        report = run_experiment(settings, directory)
        write_results(directory, script, settings, report, {"total": time.monotonic() - start_time})
    except (InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
    print_tables(report.tables, [*report.notes, f"* is significant at 95%. Intervals: {directory / 'results.md'}"])
