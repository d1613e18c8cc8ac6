"""Write a detector as model.onnx and calibrate its thresholds. All measurements then use that file, as an app does."""

import base64
import copy
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.special
import torch
from torch import nn

from hometune import common, onnx_export
from hometune.data.splits import sample_evenly
from hometune.keywords.keyword_listener import Spotter, iterate_windows

TARGET_FALSE_ALARMS_PER_HOUR = 0.5  # for each word
MIN_THRESHOLD, MAX_THRESHOLD = 0.4, 0.8  # Above the maximum, too many real voices are missed.
TAIL_SIZE = 10  # highest peaks, to which the tail is fitted
MAX_WAKE_THRESHOLD, COMMAND_THRESHOLD = 0.6, 0.4  # Both are lower, because a false alarm needs both to fail.
FIRST_STAGE_PASS_RATE, MAX_FIRST_STAGE_THRESHOLD = 0.12, 0.1  # The rate is of the windows of continuous speech.


def write_model(model: nn.Module, window_samples: int, path: Path) -> None:
    inputs = {"samples": (torch.zeros(2, window_samples), [0])}
    onnx_export.export_module(copy.deepcopy(model).cpu(), inputs, ["probabilities"], path)


def select_threshold(peaks: np.ndarray, hours: float) -> float:
    """Return the threshold for the target false-alarm rate, from a word's peak probability in each clip without it.

    Minutes of speech hold no such rare event, so an exponential tail is fitted to the highest logits and extrapolated.
    """
    floor, *tail = scipy.special.logit(np.sort(np.pad(peaks, (TAIL_SIZE, 0)))[-TAIL_SIZE - 1 :].clip(0.01, 0.99))
    logit = floor + (np.mean(tail) - floor) * np.log(TAIL_SIZE / (hours * TARGET_FALSE_ALARMS_PER_HOUR))
    return round(float(scipy.special.expit(logit).clip(MIN_THRESHOLD, MAX_THRESHOLD)), 2)


def select_first_stage_threshold(spotter: Spotter, waveforms: Sequence[np.ndarray]) -> float:
    probabilities = [
        spotter.get_trigger_probability(spotter.predict(window, spotter.first_stage))
        for waveform in waveforms
        for window in iterate_windows([waveform], spotter.window_samples)
    ]
    return min(MAX_FIRST_STAGE_THRESHOLD, float(np.quantile(probabilities, 1 - FIRST_STAGE_PASS_RATE)))


def export_detector(
    models: Sequence[nn.Module],
    words: Sequence[str],
    wake: str,
    window_samples: int,
    negatives: Sequence[np.ndarray],
    path: Path,
) -> Spotter:
    """`negatives` are waveforms without the words, which were not trained on."""
    metadata: dict[str, object] = {"labels": json.dumps([*words, "_unknown_", "_silence_"]), "threshold": 0.5}
    metadata |= {"wake": wake} if wake else {}
    for first_stage in models[1:]:
        write_model(first_stage, window_samples, path)
        metadata["first_stage"] = base64.b64encode(path.read_bytes()).decode()
    write_model(models[0], window_samples, path)
    onnx_export.set_metadata(path, metadata)
    spotter = Spotter(path)
    if spotter.first_stage:
        spotter.first_stage_threshold = select_first_stage_threshold(spotter, sample_evenly(negatives, 150))
        metadata["first_stage_threshold"] = spotter.first_stage_threshold
    peaks = common.map_in_threads(lambda waveform: np.max(list(spotter.score_stream([waveform])), axis=0), negatives)
    hours = sum(map(len, negatives)) / common.SAMPLE_RATE / 3600
    thresholds = [select_threshold(column, hours) for column in np.transpose(peaks)]
    if wake:
        thresholds = [min(thresholds[0], MAX_WAKE_THRESHOLD)] + [COMMAND_THRESHOLD] * (len(words) - 1)
    onnx_export.set_metadata(path, metadata | {"threshold": max(thresholds), "word_thresholds": json.dumps(thresholds)})
    return Spotter(path)
