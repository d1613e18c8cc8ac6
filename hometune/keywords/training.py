"""Train the detector: a head on the frozen encoder, and a small CNN distilled from it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from hometune import common
from hometune.common import Settings
from hometune.keywords.windows import script

WINDOW_COUNT = 12_000  # for up to ten words; more words get more
HEAD_EPOCH_COUNT, FIRST_STAGE_EPOCH_COUNT, SMALL_EPOCH_COUNT = 6, 8, 28
HEAD_BLOCK_COUNT, HEAD_CHANNELS = 3, 64
TEACHER_WEIGHT = 0.5  # of the head's probabilities in the CNN's targets


class Features(NamedTuple):
    encoded: Tensor  # [windows, frames, hidden_size]
    mel: Tensor  # [windows, bands, frames]
    labels: Tensor  # [windows]

    def select(self, indices: Tensor) -> Features:
        return Features(*(tensor[indices] for tensor in self))


def concatenate_features(parts: Iterable[Features]) -> Features:
    return Features(*map(torch.cat, zip(*parts, strict=True)))


def count_windows(word_count: int, quick: bool) -> int:
    return round(WINDOW_COUNT * max(1, word_count / 10) ** 0.5) // (8 if quick else 1)


class Trainer:
    def __init__(self, encoder: Any, word_count: int, settings: Settings) -> None:
        self.device, self.class_count, self.settings = common.select_device(settings.device), word_count + 2, settings
        self.encoder, self.mel = script.FrozenEncoder(encoder).to(self.device).eval(), script.LogMel(40).to(self.device)

    def extract_features(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Features:
        parts = []
        for windows, labels in tqdm(batches, leave=False, disable=None):
            encoded, mel = (script.extract_features(each, windows, self.device) for each in (self.encoder, self.mel))
            parts.append(Features(encoded, mel, torch.from_numpy(labels)))
        return concatenate_features(parts)

    @torch.no_grad()
    def predict(self, model: nn.Module, features: Tensor) -> Tensor:
        return torch.cat([model(batch.to(self.device).float()).softmax(-1).cpu() for batch in features.split(256)])

    def train_head(self, label: str, features: Features) -> nn.Module:
        torch.manual_seed(self.settings.seed)
        head = script.Head(features.encoded.shape[2], self.class_count, HEAD_BLOCK_COUNT, HEAD_CHANNELS)
        step_count = HEAD_EPOCH_COUNT * len(features.labels) // script.BATCH_SIZE
        script.train_classifier(label, head, features.encoded, features.labels, step_count, True, self.settings)
        return head

    def mine_hard_negatives(self, features: Features, background: Features) -> Features:
        """Return `features` with a sample of `background`, and with its windows that a first head scores highest."""
        sample_count = min(len(background.labels), len(features.labels) // 5)
        sample = background.select(torch.linspace(0, len(background.labels) - 1, sample_count).long())
        head = self.train_head("a head for mining", concatenate_features([features, sample]))
        hardest = self.predict(head, background.encoded)[:, :-2].amax(1).topk(sample_count // 4).indices
        return concatenate_features([features, sample, background.select(hardest.repeat(2))])

    def distill_cnn(self, head: nn.Module, features: Features, epoch_count: int) -> nn.Module:
        torch.manual_seed(self.settings.seed)
        cnn, step_count = script.KeywordCNN(self.class_count), epoch_count * len(features.labels) // script.BATCH_SIZE
        targets = (
            F.one_hot(features.labels, self.class_count)
            .float()
            .lerp(self.predict(head, features.encoded), TEACHER_WEIGHT)
        )
        script.train_classifier("the CNN", cnn, features.mel, targets, step_count, True, self.settings)
        return cnn

    def train_models(self, features: Features, is_small: bool) -> Sequence[nn.Module]:
        """Return the detector and, unless `is_small`, its first stage. Each maps waveforms to probabilities."""
        head = self.train_head("the head", features)
        cnn = self.distill_cnn(head, features, SMALL_EPOCH_COUNT if is_small else FIRST_STAGE_EPOCH_COUNT)
        models = [nn.Sequential(*parts, nn.Softmax(-1)).eval() for parts in ((self.encoder, head), (self.mel, cnn))]
        return models[1:] if is_small else models


def batch_background(windows: Sequence[np.ndarray], label: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    return (
        (np.stack(batch, dtype=np.float32), np.full(len(batch), label))
        for batch in itertools.batched(windows, 256, strict=False)
    )
