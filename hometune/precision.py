"""Enable bfloat16 on Apple Silicon, if one training step in it agrees with the CPU and is faster."""

import copy
import time

import torch
from torch import Tensor, nn

from hometune import common

MAX_RELATIVE_ERROR = 0.1  # of the gradient. The rounding of bfloat16 gives a few percent.


def run_step(model: nn.Module, inputs: Tensor, device: torch.device, is_reduced: bool) -> tuple[Tensor, float]:
    """Return the gradient, and the seconds of a step once its kernels are compiled."""
    model, inputs = copy.deepcopy(model).to(device), inputs.to(device)
    for _ in range(2):
        start_time = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, is_reduced):
            loss = (model(inputs).float() - inputs).square().mean()
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]).cpu()
    return gradient, time.perf_counter() - start_time


def is_bfloat16_usable(device: torch.device) -> bool:
    """The step has the operators of all recipes: convolutions, attention, normalization and matrix products."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        convolutions = nn.Conv1d(256, 256, 9, padding=4, groups=256), nn.Conv1d(256, 256, 3, padding=1)
        model = nn.Sequential(*convolutions, nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True))
        inputs = torch.randn(2, 256, 512)
    expected, _ = run_step(model, inputs, torch.device("cpu"), False)
    try:
        (_, float_seconds), (actual, seconds) = (run_step(model, inputs, device, flag) for flag in (False, True))
    except RuntimeError, TypeError:  # The device lacks an operator in bfloat16.
        return False
    return bool((actual - expected).norm() < MAX_RELATIVE_ERROR * expected.norm()) and seconds < 0.8 * float_seconds


def configure_precision(device: torch.device) -> None:
    if device.type == "mps" and is_bfloat16_usable(device):
        common.VERIFIED_BFLOAT16_DEVICES.add(device.type)
