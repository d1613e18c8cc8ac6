"""Faster float32 inference on x86 CPUs. The results equal those of `F.linear`, up to rounding.

PyTorch sends float32 products to MKL, which runs at under half of oneDNN's speed on AMD cores with AVX-512.
With AVX2 only, that holds for products with few rows. On other devices and in training, nothing changes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MAX_NARROW_ROWS = 32  # Token-by-token decoding has this few rows, for which oneDNN is faster with AVX2 too.
MIN_MULTIPLICATIONS = 4_000_000  # Below this, converting the input costs more than oneDNN saves.


def apply_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """states [..., in], weight [out, in] -> [..., out]"""
    is_inference = not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    is_float32 = states.is_cpu and states.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    prefers_onednn = PREFERS_ONEDNN or (
        HAS_ONEDNN and is_inference and states.numel() <= MAX_NARROW_ROWS * states.shape[-1]
    )
    if prefers_onednn and is_inference and is_float32 and states.numel() * len(weight) >= MIN_MULTIPLICATIONS:
        return F.linear(states.to_mkldnn(), weight, bias).to_dense()
    return F.linear(states, weight, bias)


class Linear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        return apply_linear(states, self.weight, self.bias)


def patch_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
