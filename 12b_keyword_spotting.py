"""Train a keyword CNN on synthetic speech, and measure what decides its accuracy on unseen speakers.

    python 12b_keyword_spotting.py [--quick]

The rows compare a random split (speaker leakage) with held-out speakers, more speakers with more clips, clean with
augmented audio, and a CNN trained from scratch with a small head on Whisper's frozen encoder.
This file needs only common.py beside it and the packages in requirements.txt.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio.functional
from matplotlib.figure import Figure
from torch import Tensor, nn

import common
from common import SAMPLE_RATE, Cell, Clip, Settings

MODEL = "openai/whisper-tiny.en"
BATCH_SIZE = 64
LEARNING_RATE = 6e-3
STEP_COUNT, SEED_COUNT = 300, 3

# ------------------------------------------------------------------------------------------------------ Data

WORDS = "open close cancel confirm next previous louder quieter play pause search help".split()


def build_dataset(words: Sequence[str], language: str, quick: bool, synthesize: Any = None) -> list[Clip]:
    """Return every word in every voice, at three speaking rates."""
    voices = [voice for voice in common.list_voices(language, min_count=4) if not (quick and voice.is_slow)]
    combinations = itertools.product(voices, words, [1.0] if quick else [0.8, 1.0, 1.2])
    requests = [
        common.SynthesisRequest(word, voice, tts_text=f"{word}.", rate=rate) for voice, word, rate in combinations
    ]
    return common.synthesize_clips(requests, synthesize)


def place_in_window(waveform: np.ndarray, offset: int, length: int = SAMPLE_RATE) -> np.ndarray:
    """Return `length` samples in which `waveform` starts at `offset`, which may be negative."""
    window, visible = np.zeros(length, np.float32), waveform[max(0, -offset) : max(0, length - offset)]
    window[max(0, offset) : max(0, offset) + len(visible)] = visible
    return window


def center_in_window(waveform: np.ndarray, length: int = SAMPLE_RATE) -> np.ndarray:
    """Center a short waveform, or cut the `length` samples of highest energy from a long one."""
    if len(waveform) <= length + 320:
        return place_in_window(waveform, (length - len(waveform)) // 2, length)
    frame_energy = waveform[: len(waveform) // 320 * 320].reshape(-1, 320).var(1)
    center_frame = int(np.convolve(frame_energy, np.hanning(length // 320), mode="same").argmax())
    return place_in_window(waveform, length // 2 - 320 * center_frame, length)


def sample_balanced(clips: Sequence[Clip], count: int, rng: random.Random) -> list[Clip]:
    """Return `count` random clips, with the words equally frequent."""
    counters = {clip.text: itertools.count() for clip in clips}
    return sorted(rng.sample(list(clips), len(clips)), key=lambda clip: next(counters[clip.text]))[:count]


# ---------------------------------------------------------------------------------------------------- Models


class LogMel(nn.Module):
    """waveforms [batch, samples] -> Whisper's log-mel features [batch, bands, samples / 160], at any input gain.

    The STFT is written as a convolution, which every ONNX runtime supports.
    """

    fourier_basis: Tensor
    mel_filters: Tensor

    def __init__(self, band_count: int) -> None:
        super().__init__()
        angles = 2 * torch.pi * (torch.arange(201)[:, None] * torch.arange(400) % 400) / 400
        self.fourier_basis = nn.Buffer((torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(400))[:, None])
        filters = torchaudio.functional.melscale_fbanks(201, 0, 8000, band_count, SAMPLE_RATE, "slaney", "slaney")
        self.mel_filters = nn.Buffer(filters.T.contiguous())

    def forward(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):  # bfloat16 rounding would mask the quiet bands.
            waveforms = waveforms - waveforms.mean(1, keepdim=True)
            waveforms = 0.5 * waveforms / waveforms.abs().amax(1, keepdim=True).clamp(min=1e-3)
            padded = F.pad(waveforms[:, None], (200, 40), mode="reflect")
            squares = F.conv1d(padded, self.fourier_basis, stride=160).square()  # real parts, then imaginary parts
            log_mel = (self.mel_filters @ (squares[:, :201] + squares[:, 201:])).clamp(min=1e-10).log10()
        return (torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4


class FrozenEncoder(nn.Module):
    """waveforms [batch, samples] -> [batch, samples / 640, hidden_size]: Whisper's encoder without 30 s of padding."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.mel, self.layers, self.norm = LogMel(encoder.num_mel_bins), encoder.layers, encoder.layer_norm
        self.stem = nn.Sequential(encoder.conv1, nn.GELU(), encoder.conv2, nn.GELU())
        self.positions = nn.Parameter(encoder.embed_positions.weight[:200].clone(), requires_grad=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        states = self.stem(self.mel(waveforms)).mT
        states = states + self.positions[: states.shape[1]]
        for layer in self.layers:
            states = layer(states, None)
        return self.norm(states).unflatten(1, (-1, 2)).mean(2)


class Head(nn.Module):
    """features [batch, frames, width] -> logits [batch, classes], with residual depthwise-separable convolutions."""

    def __init__(self, width: int, class_count: int, block_count: int = 2, channels: int = 48) -> None:
        super().__init__()
        self.conv_in = nn.Sequential(nn.Conv2d(width, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels, (1, 9), padding=(0, 4), groups=channels, bias=False),
                nn.Conv2d(channels, channels, 1, bias=False),
                nn.BatchNorm2d(channels),
            )
            for _ in range(block_count)
        )
        self.classifier = nn.Linear(2 * channels, class_count)

    def forward(self, features: Tensor) -> Tensor:
        # A channels-last image of height 1 uses the fastest CPU kernels.
        states = self.conv_in(features.contiguous()[:, None].permute(0, 3, 1, 2))
        for block in self.blocks:
            states = (states + block(states)).relu()
        return self.classifier(torch.cat([states.mean((2, 3)), states.amax((2, 3))], 1))  # mean and max pooling


class KeywordCNN(nn.Module):
    """log-mel [batch, 40, frames] -> logits [batch, classes], with about 24,000 parameters."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, kernel_size, time_stride in ((1, 5, 2), (16, 3, 2), (16, 3, 1)):
            layers.append(nn.Conv2d(in_channels, 16, kernel_size, (2, time_stride), kernel_size // 2, bias=False))
            layers += [nn.BatchNorm2d(16), nn.ReLU()]
        self.stem, self.head = nn.Sequential(*layers), Head(16 * 5, class_count, block_count=5)

    def forward(self, mel: Tensor) -> Tensor:
        mel = torch.maximum(mel, mel.amax((1, 2), keepdim=True) - 1.5)  # Limit the dynamic range to 60 dB.
        mel = mel - mel.mean(2, keepdim=True)  # Mean normalization removes the microphone's response.
        return self.head(self.stem(mel[..., None].permute(0, 3, 1, 2)).permute(0, 3, 1, 2).flatten(2))


# ------------------------------------------------------------------------------------- Augmentation and loss


def apply_spec_augment(mel: Tensor) -> Tensor:
    """SpecAugment on [batch, bands, frames], with smooth random warping of both time and frequency."""
    (batch_size, band_count, frame_count), device = mel.shape, mel.device

    def sample_field(band_knots: int, time_knots: int) -> Tensor:
        knots = torch.randn(batch_size, 1, band_knots, time_knots, device=device)
        return F.interpolate(knots, (band_count, frame_count), mode="bilinear", align_corners=True)[:, 0]

    times = torch.linspace(-1, 1, frame_count, device=device) + 5 / frame_count * sample_field(1, 8)
    bands = torch.linspace(-1, 1, band_count, device=device)[:, None]
    bands = bands + 0.04 * sample_field(5, 1) + 0.025 * sample_field(5, 6)
    warped = F.grid_sample(mel[:, None], torch.stack([times, bands], -1).clamp(-1, 1), align_corners=True)[:, 0]
    warped = warped + 0.08 * sample_field(8, 10) + 0.08 * sample_field(1, 12)  # local gain
    mean = warped.mean(2, keepdim=True)
    masked = torchaudio.functional.mask_along_axis_iid(warped - mean, mask_param=8, mask_value=0.0, axis=1)
    return torchaudio.functional.mask_along_axis_iid(masked, mask_param=10, mask_value=0.0, axis=2) + mean


def augment_features(features: Tensor) -> Tensor:
    """Channel dropout and mixup on encoder features [batch, frames, width]: real speech is less clear than TTS."""
    features = features * F.dropout(torch.ones_like(features[:, :1]), 0.4)
    return torch.lerp(features, features.roll(1, 0), 0.3 * torch.rand_like(features[:, :1, :1]))


def compute_loss(model: nn.Module, features: Tensor, targets: Tensor, augment: bool) -> Tensor:
    """`targets` are class indices [batch] or probabilities [batch, classes]."""
    if augment:
        features = apply_spec_augment(features) if isinstance(model, KeywordCNN) else augment_features(features)
    with common.autocast(features.device):
        return F.cross_entropy(model(features), targets, label_smoothing=0.05)


# ----------------------------------------------------------------------------------------------------- Train


@torch.no_grad()
def extract_features(frontend: nn.Module, windows: np.ndarray, device: torch.device) -> Tensor:
    """The frontend is frozen, so it runs once per window. Return its output in float16 on the CPU."""
    with common.autocast(device):
        return torch.cat([frontend(batch.to(device)).half().cpu() for batch in torch.from_numpy(windows).split(32)])


def train_classifier(
    label: str, model: nn.Module, features: Tensor, targets: Tensor, step_count: int, augment: bool, settings: Settings
) -> None:
    device = common.select_device(settings.device)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr or LEARNING_RATE, weight_decay=0.05, fused=True)
    for _ in common.iterate_steps(label, optimizer, settings.steps or step_count, settings, model.buffers()):
        indices = torch.randint(len(targets), (BATCH_SIZE,))
        compute_loss(model, features[indices].to(device).float(), targets[indices].to(device), augment).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


# -------------------------------------------------------------------------------------------------- Evaluate


class Condition(NamedTuple):
    """One row of the table, for one seed."""

    label: str
    train: list[Clip]
    test: list[Clip]
    augment: bool = False
    uses_encoder: bool = False


class Score(NamedTuple):
    condition: Condition
    parameter_count: int
    accuracies: dict[str, float]  # percent, by test set
    confusion: np.ndarray  # [reference, prediction], on the clean test set


def build_conditions(clips: Sequence[Clip], seed: int) -> list[Condition]:
    """Return the random split, the held-out split, the speaker sweep, and the two augmented conditions."""
    rng, split_index = random.Random(seed), common.assign_splits([clip.speaker for clip in clips], 0, 0.25, seed)
    train, test = ([clip for clip in clips if split_index[clip.speaker] == index] for index in (0, 2))
    shuffled, speakers = rng.sample(list(clips), len(clips)), [name for name in split_index if split_index[name] == 0]
    conditions = [
        Condition("random split (leaks speakers)", shuffled[: len(train)], shuffled[len(train) :]),
        Condition("held-out speakers", train, test),
    ]
    min_count = max(1, len(speakers) // 6)
    clip_count = min_count * len(train) // len(speakers)  # equal in all rows of the sweep
    for count in sorted({min_count, min(2 * min_count, len(speakers)), len(speakers)}):
        subset = sample_balanced([clip for clip in train if clip.speaker in speakers[:count]], clip_count, rng)
        conditions.append(Condition(f"{count} x {clip_count // count} clips per speaker", subset, test))
    conditions.append(Condition("held-out, augmented", train, test, augment=True))
    return [*conditions, Condition("augmented, frozen encoder", train, test, augment=True, uses_encoder=True)]


def score_conditions(
    encoder: Any, words: Sequence[str], clips: Sequence[Clip], real_clips: Sequence[Clip], settings: Settings
) -> list[list[Score]]:
    """Train a closed-set classifier for each condition and seed. Return the scores of each condition."""
    device, all_clips = common.select_device(settings.device), [*clips, *real_clips]
    frontends = {False: LogMel(40).to(device), True: FrozenEncoder(encoder).to(device).eval()}
    clip_indices = {clip: index for index, clip in enumerate(all_clips)}

    @functools.cache
    def extract_all(uses_encoder: bool, level: str, seed: int) -> Tensor:
        windows = [common.augment_waveform(center_in_window(c.load()), level, seed + int(c.key, 16)) for c in all_clips]
        return extract_features(frontends[uses_encoder], np.stack(windows), device)

    def select(condition: Condition, subset: Sequence[Clip], level: str, seed: int = 0) -> tuple[Tensor, Tensor]:
        features = extract_all(condition.uses_encoder, level, seed if level != "off" else 0)
        return features[[clip_indices[clip] for clip in subset]], torch.tensor([words.index(c.text) for c in subset])

    @torch.no_grad()
    def compute_confusion(model: nn.Module, features: Tensor, labels: Tensor) -> np.ndarray:
        predictions = model(features.to(device).float()).argmax(1).cpu()
        return (len(words) * labels + predictions).bincount(minlength=len(words) ** 2).view(len(words), -1).numpy()

    scores = defaultdict(list)
    for seed in range(settings.seed, settings.seed + (1 if settings.quick else SEED_COUNT)):
        for row_index, condition in enumerate(build_conditions(clips, seed)):
            levels = ("off", "mild", "strong") if condition.augment else ("off",)
            copies = [select(condition, condition.train, level, seed=1) for level in levels]
            features, labels = map(torch.cat, zip(*copies, strict=True))
            torch.manual_seed(seed)
            model = Head(features.shape[2], len(words)) if condition.uses_encoder else KeywordCNN(len(words))
            label, step_count = f"{condition.label}, seed {seed}", STEP_COUNT // (6 if settings.quick else 1)
            train_classifier(label, model, features, labels, step_count, condition.augment, settings)

            test_sets = {"accuracy": (condition.test, "off"), "noisy accuracy": (condition.test, "strong")}
            test_sets |= {"real voices": (list(real_clips), "off")} if real_clips else {}
            matrices = {name: compute_confusion(model, *select(condition, *args)) for name, args in test_sets.items()}
            accuracies = {name: float(100 * matrix.trace() / matrix.sum()) for name, matrix in matrices.items()}
            parameter_count = sum(parameter.numel() for parameter in model.parameters())
            scores[row_index].append(Score(condition, parameter_count, accuracies, matrices["accuracy"]))
    return list(scores.values())


# ------------------------------------------------------------------------------------------- Table and plots


def format_spread(values: Sequence[float]) -> Cell:
    """The mean over seeds, with the minimum and the maximum."""
    mean = f"{np.mean(values):.1f}"
    return Cell(mean, f"{mean} ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else mean)


def count_speakers(clips: Sequence[Clip]) -> int:
    return len({clip.speaker for clip in clips})


def build_table(scores: Sequence[Sequence[Score]], clips: Sequence[Clip]) -> common.Table:
    rows = []
    for seeds in scores:
        condition, parameter_count, accuracies, _ = seeds[0]
        sizes = [f"{size:,}" for size in (count_speakers(condition.train), len(condition.train), parameter_count)]
        spreads = [format_spread([score.accuracies[name] for score in seeds]) for name in accuracies]
        rows.append([condition.label, *sizes, *spreads])
    leaked, held_out = ([score.accuracies["accuracy"] for score in seeds] for seeds in scores[:2])
    notes = [
        f"Closed-set accuracy in percent, averaged over {len(held_out)} seeds that hold out different speakers. "
        f"{len(clips)} clips by {count_speakers(clips)} voices.",
        f"A random split overestimates accuracy by {format_spread(np.subtract(leaked, held_out).tolist()).detail}.",
    ]
    if count_speakers(clips) < 15:
        notes.append("With so few voices the rows are noisy. Install espeak-ng and flite for more.")
    columns = ["training", "speakers", "clips", "parameters", *scores[0][0].accuracies]
    return common.Table("What decides accuracy on unseen speakers", columns, rows, notes)


def plot_confusion(path: Path, words: Sequence[str], confusion: np.ndarray, title: str) -> None:
    figure = Figure(figsize=(3 + 0.27 * len(words),) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(confusion, cmap="Blues")
    for row, column in np.argwhere(confusion):
        color = "white" if confusion[row, column] > confusion.max() / 2 else "black"
        axes.text(column, row, confusion[row, column], ha="center", va="center", size="x-small", color=color)
    axes.set_xticks(range(len(words)), words, rotation=90, parse_math=False)
    axes.set_yticks(range(len(words)), words, parse_math=False)
    axes.set(xlabel="Prediction", ylabel="Reference", title=title)
    figure.savefig(path)


def plot_speaker_sweep(path: Path, accuracies: Mapping[int, list[float]]) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(accuracies), [np.mean(values) for values in accuracies.values()], "o-")
    axes.plot(list(accuracies), list(accuracies.values()), ".", color="gray")
    axes.set(xlabel="Training speakers", ylabel="Accuracy on held-out speakers, %", xticks=list(accuracies))
    axes.set_title("A constant number of clips from more speakers; one dot per seed")
    figure.savefig(path)


def plot_spectrograms(path: Path, clips: Sequence[Clip]) -> None:
    import librosa.display

    figure = Figure(figsize=(9, 4), layout="constrained")
    for column, clip in zip(figure.subplots(2, len(clips), squeeze=False).T, clips, strict=True):
        for axes, level in zip(column, ("off", "strong"), strict=True):
            window = torch.from_numpy(common.augment_waveform(center_in_window(clip.load()), level, 0))
            librosa.display.specshow(LogMel(40)(window[None])[0].numpy(), cmap="magma", ax=axes)
            title = f"{clip.text}, {clip.speaker}" if level == "off" else "augmented"
            axes.set_title(title, size="x-small", parse_math=False)
    figure.savefig(path)


def run_comparison(
    encoder: Any, clips: Sequence[Clip], real_clips: Sequence[Clip], settings: Settings, directory: Path
) -> common.Report:
    words = list(dict.fromkeys(clip.text for clip in clips))
    scores = score_conditions(encoder, words, clips, real_clips, settings)
    _, held_out, *sweep, _, with_encoder = scores
    confusion = np.sum([score.confusion for score in held_out], axis=0)
    plot_confusion(directory / "confusion.png", words, confusion, "The CNN on held-out speakers")
    curve = {count_speakers(s[0].condition.train): [score.accuracies["accuracy"] for score in s] for s in sweep}
    plot_speaker_sweep(directory / "speakers.png", curve)
    one_per_speaker = list({clip.speaker: clip for clip in clips if clip.text == words[0]}.values())
    plot_spectrograms(directory / "spectrograms.png", one_per_speaker[:: -(-len(one_per_speaker) // 4)])
    accuracy = float(np.mean([score.accuracies["accuracy"] for score in with_encoder]))
    return common.Report([build_table(scores, clips)], {"accuracy": accuracy})


def run_experiment(settings: Settings, directory: Path) -> common.Report:
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(settings.model, dtype=torch.float32).encoder.requires_grad_(False)
    return run_comparison(encoder, build_dataset(WORDS, "en", settings.quick), [], settings, directory)


if __name__ == "__main__":
    common.run_script("12b_keyword_spotting", run_experiment, MODEL)
