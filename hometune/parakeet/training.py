"""Run the script's Parakeet recipes on an accelerated model, and choose among them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import hometune
from hometune import common
from hometune.common import Clip, Settings
from hometune.config import ParakeetConfig
from hometune.parakeet.model import Parakeet, script

UNFAMILIAR_WER = 30.0  # From this base WER up, the acoustics are new, which only the lower layers can learn.
BACKWARD_DROP_RATE = 0.5  # with LoRA on all layers; a higher rate loses the gain


def cache_top_layers(base: Parakeet) -> Parakeet:
    """Return `base`, sharing its cached lower layers with the default recipe."""
    return base.replace_weights({}, script.TOP_LAYERS.count_frozen_layers(base.model))


def select_recipe(base: Parakeet, development: Sequence[Clip], config: ParakeetConfig) -> Any:
    """Return the recipe that a flag names, or else the cheapest that suffices for this speech."""
    if config.full or config.layers:
        recipe = (
            script.FULL if config.full else {"top": script.TOP_LAYERS, "all": script.ALL_LAYERS}[str(config.layers)]
        )
    else:
        wer = common.measure_rate(development, cache_top_layers(base).transcribe(development, is_exact=False)).value
        recipe = script.ALL_LAYERS if wer >= UNFAMILIAR_WER else script.TOP_LAYERS
    return dataclasses.replace(recipe, learning_rate=config.lr or recipe.learning_rate)


def describe_recipe(recipe: Any, model: Any) -> str:
    layer_count = len(model.encoder.layers) - recipe.count_frozen_layers(model)
    return f"LoRA on {layer_count} encoder layers" if recipe.rank else "full fine-tuning"


def make_student(base: Parakeet, recipe: Any) -> Any:
    student = script.make_student(base.mixed_precision_model if recipe.rank else base.model, recipe)
    drops_branches = recipe.rank and not recipe.count_frozen_layers(student)
    return hometune.accelerate(student, backward_drop_rate=BACKWARD_DROP_RATE if drops_branches else 0.0)


def train_student(label: str, base: Parakeet, clips: Sequence[Clip], recipe: Any, settings: Settings) -> Any:
    torch.manual_seed(settings.seed)
    student = make_student(base, recipe)
    script.train_student(label, base.get_frozen_encoder(), student, clips, recipe, settings)
    return student


def merge_student(base: Parakeet, recipe: Any, student: Any, alpha: float) -> Parakeet:
    if not alpha:
        return cache_top_layers(base)
    return base.replace_weights(
        script.interpolate_student(base.model, student, alpha), recipe.count_frozen_layers(student)
    )


def score_candidates(
    label: str, base: Parakeet, recipe: Any, student: Any, alphas: Sequence[float], development: Sequence[Clip]
) -> list[Any]:
    def transcribe(student: Any, alpha: float) -> common.Hypotheses:
        return merge_student(base, recipe, student, alpha).transcribe(development, is_exact=False)

    return script.score_candidates(label, student, alphas, transcribe, development)
