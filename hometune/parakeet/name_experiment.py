"""`hometune 13 --names`: train the names, select the interpolation weight, and score the baselines."""

import functools
from collections.abc import Sequence

from hometune import common, recipes, runs
from hometune.common import Clip, Splits
from hometune.evaluation.metrics import NameMatcher
from hometune.evaluation.results import Transcribe
from hometune.parakeet import boosting, names, training
from hometune.parakeet.model import Parakeet

BOOSTING, NAMES = "boosting", "fine-tuned"
NEGATIVE_STRIDE = 3  # Parakeet needs fewer hard negatives than Whisper, and each costs it far more.


def select_boosting(base: Parakeet, development: Sequence[Clip], matcher: NameMatcher) -> Transcribe:
    """Return the base model with the boost weight that recalls most names on `development`, net of false insertions."""

    def score(transcribe: Transcribe) -> int:
        comparisons = [matcher.compare(*pair) for pair in transcribe(development).items()]
        return sum(recalled.total() - 4 * inserted.total() for _, recalled, inserted in comparisons)

    transcribe = functools.partial(names.cache_frozen_layers(base).transcribe, boosted_texts=list(matcher.names))
    return max((functools.partial(transcribe, boost_weight=weight) for weight in boosting.WEIGHTS), key=score)


def train_names(run: runs.Run, base: Parakeet, splits: Splits[Clip], matcher: NameMatcher) -> tuple[Parakeet, str]:
    """Return the fine-tuned model, and a description of it."""
    with run.time_stage("running the frozen layers"):
        examples = names.build_examples(base, splits.train, matcher)
    with run.time_stage("training the names"):
        student = names.train_student(base, examples, matcher, run.get_settings())

    def merge_student(alpha: float) -> Parakeet:
        return training.merge_student(base, names.RECIPE, student, alpha) if alpha else names.cache_frozen_layers(base)

    with run.time_stage("scoring"):
        alpha = recipes.load_script(recipes.WHISPER).select_lora_scale(
            lambda alpha: merge_student(alpha).transcribe(splits.development),
            names.ALPHAS,
            splits.development,
            list(matcher.names),
        )
    parameter_count = sum(parameter.numel() for parameter in common.get_trainable_parameters(student).values())
    description = f"{training.describe_recipe(names.RECIPE, base.model)} and the predictor, at alpha {alpha:g}"
    return merge_student(alpha), f"{description}: {len(examples):,} synthetic clips, {parameter_count:,} parameters"
