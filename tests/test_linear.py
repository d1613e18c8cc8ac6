import copy
import random

import pytest
import torch
from torch import nn

from hometune import linear


@pytest.fixture(autouse=True)
def prefer_onednn(monkeypatch):
    monkeypatch.setattr(linear, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())


def create_layer_pair(inputs, outputs, bias=True):
    plain = nn.Sequential(nn.Linear(inputs, outputs, bias))
    fast = copy.deepcopy(plain)
    linear.patch_linear_layers(fast)
    return plain, fast


def uses_onednn(model, states):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(states)
    return any(event.name == "aten::mkldnn_linear" for event in profile.events())


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_layout_gives_the_plain_result(seed, monkeypatch):
    monkeypatch.setattr(linear, "MIN_MULTIPLICATIONS", 0)
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    width, leading = rng.randint(1, 90), [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
    plain, fast = create_layer_pair(width, rng.randint(1, 90), bias=seed % 2 == 0)
    states = torch.randn(width, *leading).movedim(0, -1) if seed % 3 else torch.randn(*leading, width)
    with torch.no_grad():
        torch.testing.assert_close(fast(states), plain(states))
    assert fast.state_dict().keys() == plain.state_dict().keys()


def test_only_large_float32_inference_uses_onednn():
    (_, fast), states = create_layer_pair(256, 256), torch.randn(100, 256)
    assert not uses_onednn(fast, states)
    with torch.no_grad():
        assert uses_onednn(fast, states) == linear.PREFERS_ONEDNN
        assert not uses_onednn(fast, states[:1])
        assert "mkldnn" not in str(torch.export.export(fast, (states,)).graph)
        with torch.autocast("cpu", torch.bfloat16):
            assert fast(states).dtype == torch.bfloat16
