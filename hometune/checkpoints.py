"""Checkpoints for the scripts' training loops. On a CPU, a resumed run ends with the same weights."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from hometune import common, files

INTERVAL_SECONDS = 30.0


def save_checkpoint(
    path: Path, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor], step_count: int, is_final: bool
) -> None:
    tensors = {"step": torch.tensor(step_count)} | {f"buffer.{index}": value for index, value in enumerate(buffers)}
    for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
        state = {"weight": parameter} | ({} if is_final else optimizer.state[parameter])
        tensors |= {f"{name}.{index}": value for name, value in state.items()}
    with files.write_atomically(path) as temporary_path:
        common.save_tensors(temporary_path, tensors)


def load_checkpoint(path: Path, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor]) -> int:
    """Restore weights, buffers and optimizer state, and return the number of completed steps."""
    try:
        tensors = safetensors.torch.load_file(path)
    except FileNotFoundError:
        return 0
    except safetensors.SafetensorError:
        common.log(f"{path} is damaged, so this training starts again.")
        return 0
    step_count, parameters = int(tensors.pop("step")), optimizer.param_groups[0]["params"]
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        name, index = key.split(".")[0], int(key.split(".")[1])
        if name in ("weight", "buffer"):
            (parameters if name == "weight" else buffers)[index].data.copy_(value)
        else:  # Fused optimizers need their state in the memory format of the weight.
            restored = torch.empty_like(parameters[index]).copy_(value) if value.ndim else value.clone()
            state.setdefault(index, {})[name] = restored
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return step_count


def resume_steps(
    directory: Path, label: str, optimizer: torch.optim.Optimizer, step_count: int, buffers: Sequence[Tensor]
) -> Iterator[int]:
    """Yield the steps that remain of the training named `label`, and save a checkpoint periodically."""
    path = directory / f"{common.compute_hash(label)[:12]}.safetensors"
    first_step, deadline = load_checkpoint(path, optimizer, buffers), time.monotonic() + INTERVAL_SECONDS
    for step in range(first_step, step_count):
        yield step
        is_final, start_time = step + 1 == step_count, time.monotonic()
        if is_final or start_time > deadline:
            common.check_finite(optimizer.param_groups[0]["params"], step)  # Keep the last finite checkpoint.
            save_checkpoint(path, optimizer, buffers, step + 1, is_final)
            is_slow = time.monotonic() - start_time > 3
            deadline = time.monotonic() + INTERVAL_SECONDS * (4 if is_slow else 1)
