"""What the benchmarks share: clocks, memory, and clips that are loaded before the clock starts."""

import contextlib
import dataclasses
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch


class Trial(NamedTuple):
    device: torch.device
    seed: int
    recordings: Path


def time_call(function):
    """Return the seconds that `function` takes, and its result."""
    start_time, result = time.perf_counter(), function()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time, result


def time_mean_step(run_step, min_count):
    """Return the mean of at least `min_count` steps and two seconds, after a warmup of one step and two seconds."""
    steps = itertools.count()

    def sample_times(count):
        times = []
        while len(times) < count or sum(times) < 2:
            times.append(time_call(lambda: run_step(next(steps)))[0])
        return times

    sample_times(1)
    return statistics.mean(sample_times(min_count))


def step_optimizer(loss, optimizer):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


def measure_peak_gigabytes():
    if torch.cuda.is_available() and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def preload_clips(clips):
    return [dataclasses.replace(clip, load=clip.load().copy) for clip in clips]


@contextlib.contextmanager
def use_empty_cache():
    """Whatever hometune caches, it computes on the clock."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, HOMETUNE_CACHE=directory):
        yield
