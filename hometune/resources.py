"""Estimate the download, the time and the memory of a run, and refuse one that cannot fit."""

import contextlib
import os
import time
from typing import NamedTuple

import torch

from hometune import common, hub
from hometune.common import InputError, Table

SYNTHESIS_SPEED = 10  # seconds of speech per second and CPU core
MATMUL_EFFICIENCY = 0.6  # of a whole run, relative to one large matrix product
RUNTIME_GIGABYTES = 1.5  # Python, the libraries and a batch


class Cost(NamedTuple):
    gigabytes: float  # beyond RUNTIME_GIGABYTES
    teraflops: float
    synthetic_seconds: float = 0.0


def measure_teraflops_per_second(device: torch.device) -> float:
    matrix, times = torch.ones(1024, 1024, dtype=common.get_compute_dtype(device), device=device), []
    for _ in range(5):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start_time)
    return 2 * 1024**3 / 1e12 / min(times)


def get_memory_gigabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[1] / 1e9
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9


def check_memory(cost: Cost, device: torch.device) -> None:
    if (required := cost.gigabytes + RUNTIME_GIGABYTES) > (available := get_memory_gigabytes(device)):
        raise InputError(
            f"This run needs about {required:.1f} GB of memory, and the {device.type} device has {available:.1f} GB. "
            "Choose a smaller --model, or for Parakeet --layers top."
        )


def describe_cost(cost: Cost, model: str, device: torch.device) -> Table:
    seconds = cost.synthetic_seconds / SYNTHESIS_SPEED / (os.process_cpu_count() or 1)
    seconds += cost.teraflops / MATMUL_EFFICIENCY / measure_teraflops_per_second(device)
    download = "unknown"
    with contextlib.suppress(InputError):
        download = f"{hub.count_download_bytes(model) / 1e6:,.0f}" if model else "0"
    row = [download, f"{max(1, round(seconds / 60))}", f"{cost.gigabytes + RUNTIME_GIGABYTES:.1f}"]
    note = "Time and memory are rough estimates for an empty cache."
    return Table("Resources", ["model download, MB", "minutes", "peak memory, GB"], [row], [note])
