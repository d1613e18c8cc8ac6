from pathlib import Path

import pytest
import torch
from helpers import run_cli

from hometune import exit_codes, precision, resources


def test_check_prints_estimates_and_a_run_that_cannot_fit_is_refused(stub_tts, monkeypatch, capsys):
    assert run_cli("13", "--full", "--check") == 0
    assert "rough estimates" in capsys.readouterr().out
    monkeypatch.setattr(resources, "get_memory_gigabytes", lambda device: 8.0)
    assert run_cli("13", "--layers", "top", "--check") == 0
    assert run_cli("13", "--full") == 2
    assert "device has 8.0 GB" in capsys.readouterr().err and not Path("results").exists()


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("MPS backend out of memory")])
def test_running_out_of_memory_gives_advice(error, capsys):
    def fail(_):
        raise error

    assert exit_codes.run_command(fail, []) == 2
    assert "smaller --model" in capsys.readouterr().err


@pytest.mark.parametrize(("gain", "seconds", "expected"), [(1, 0.5, True), (1.5, 0.5, False), (1, 1, False)])
def test_bfloat16_is_used_only_if_it_agrees_and_is_faster(monkeypatch, gain, seconds, expected):
    def run_step(model, inputs, device, is_reduced):
        gradient, _ = original(model, inputs[:1], device, False)
        return (gain * gradient, seconds) if is_reduced else (gradient, 1)

    original = precision.run_step
    monkeypatch.setattr(precision, "run_step", run_step)
    assert precision.is_bfloat16_usable(torch.device("cpu")) == expected
