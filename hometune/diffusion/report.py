"""Score samples against a user's held-out images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hometune import hub
from hometune.common import Estimate, Report, Table, format_estimate
from hometune.diffusion.pretrained import script
from hometune.evaluation.gates import Gate, Requirement, apply_verdict
from hometune.evaluation.results import BASE

FEATURE_MODEL = "facebook/dinov2-small"
ADAPTER = "default adapter"
MAX_MEMORIZATION, MIN_DIVERSITY = 5.0, 50.0  # percent
MIN_HELD_OUT_COUNT = 10


def load_feature_model() -> Any:
    from transformers import Dinov2Model

    directory = hub.get_model_directory(FEATURE_MODEL, ["config.json"])
    return hub.load_pretrained(Dinov2Model, directory, use_safetensors=True).eval()


@torch.no_grad()
def extract_features(model: Any, images: Tensor) -> Tensor:
    """images [count, 3, size, size] -> unit vectors [count, hidden_size]"""
    mean, std = (torch.tensor(rgb)[:, None, None] for rgb in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    batches = (
        F.interpolate(script.to_float(batch), 126, mode="bilinear", antialias=True) for batch in images.split(16)
    )
    return F.normalize(torch.cat([model((batch / 2 + 0.5 - mean) / std).pooler_output for batch in batches]))


def bootstrap_energy_distance(samples: Tensor, held_out: Tensor) -> np.ndarray:
    """Return 100 x the energy distance between two sets of features, followed by that of 1,000 resamples.

    It is about 0 for two sets from one distribution, and mode collapse does not lower it.
    """
    rng, pairs = np.random.default_rng(0), [(samples, held_out), (samples, samples), (held_out, held_out)]
    between, *within = (torch.cdist(first, second).numpy() for first, second in pairs)
    weights = [np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), 1000)]) for n in between.shape]
    distance = 2 * ((weights[0] @ between) * weights[1]).sum(1) / between.size
    for matrix, counts in zip(within, weights, strict=True):
        distance -= ((counts @ matrix) * counts).sum(1) / np.maximum(1, len(matrix) ** 2 - (counts**2).sum(1))
    return 100 * distance


def summarize_bootstrap(values: np.ndarray) -> Estimate:
    value, half_width = float(values[0]), 1.96 * float(values[1:].std())
    return Estimate(value, value - half_width, value + half_width)


def build_gates(
    distance_change: Estimate, memorization: Estimate, diversity: Estimate, held_out_count: int
) -> list[Gate]:
    advice = "Look at samples.png, and bring more images."
    gates = [
        Gate("Change in the distance to the held-out images", distance_change, is_change=True, advice=advice),
        Gate("Memorization rate", memorization, MAX_MEMORIZATION, False, Requirement.ESTIMATE, advice=advice),
        Gate("Diversity", diversity, MIN_DIVERSITY, True, Requirement.ESTIMATE, advice=advice),
    ]
    if held_out_count < MIN_HELD_OUT_COUNT:
        gates.append(Gate(f"Only {held_out_count} images were held out. Bring 50 or more."))
    return gates


def build_report(rows: Mapping[str, Any], held_out: Tensor, feature_model: Any, directory: Path) -> Report:
    """`rows` are the script's Row of each model."""
    dataset, sample_count = rows[BASE].dataset, len(rows[BASE].samples)
    all_rows = {**rows, "training images": script.Row(script.to_float(dataset.images[:sample_count]), dataset)}
    reference, distances, scores = extract_features(feature_model, held_out), {}, {}
    for label, row in all_rows.items():
        distances[label] = bootstrap_energy_distance(extract_features(feature_model, row.samples), reference)
        copies, diversity = (
            script.measure_memorization(row.samples, dataset),
            script.measure_diversity(row.samples, dataset.images),
        )
        scores[label] = [summarize_bootstrap(distances[label]), copies, diversity]
    changes = {label: summarize_bootstrap(distances[ADAPTER] - distances[label]) for label in rows if label != ADAPTER}
    notes = [f"Distance, the adapter minus {label}: {format_estimate(c, True).detail}." for label, c in changes.items()]
    notes.append(
        f"Distance is 100 x the energy distance from {sample_count} samples to {len(held_out)} held-out images, in the "
        f"features of {FEATURE_MODEL}. Copies is the memorization rate. Diversity is relative to the training images."
    )
    cells = [[label, *map(format_estimate, scores[label]), *script.format_cost(row)] for label, row in all_rows.items()]
    table = Table("Your images", ["model", "distance", "copies", "diversity", "parameters", "time, s"], cells, notes)
    script.plot_sample_grid(directory / "samples.png", {label: row.samples for label, row in all_rows.items()}, 16)
    distance, copies, diversity = scores[ADAPTER]
    headline = {"feature_distance": distance.value, "near_copies": copies.value}
    report = Report([table], headline, ["No figure replaces looking at samples.png."])
    apply_verdict(report, build_gates(changes[BASE], copies, diversity, len(held_out)))
    return report
