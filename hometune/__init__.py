"""Fine-tune speech and image models on your own machine, and measure the result on held-out data."""

import importlib
from typing import Any

TASK_PACKAGES = {"whisper": "whisper", "parakeet_tdt": "parakeet"}  # by the model_type of a transformers config


def accelerate(model: Any, **options: Any) -> Any:
    """Patch a stock `WhisperForConditionalGeneration` or `ParakeetForTDT` in place with faster paths, and return it.

    Parameter names, saved files and results (up to rounding) are unchanged. A training forward pass with `labels`
    returns the loss without `logits`. docs/speed.md lists the patches and the `options`.
    """
    model_type = model.config.model_type
    if model_type not in TASK_PACKAGES:
        raise TypeError(f"accelerate() supports the model types {', '.join(TASK_PACKAGES)}, not {model_type!r}")
    stock_model = model.get_base_model() if hasattr(model, "get_base_model") else model  # inside a PeftModel
    importlib.import_module("hometune.linear").patch_linear_layers(stock_model)
    importlib.import_module(f"hometune.{TASK_PACKAGES[model_type]}.accelerate").patch_model(stock_model, **options)
    return model
