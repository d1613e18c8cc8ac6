"""What is measured on Parakeet beyond the shared metrics: noisy audio, and exact product names and numbers."""

from collections.abc import Callable, Sequence

from hometune.data.splits import sample_evenly
from hometune.evaluation import metrics
from hometune.evaluation.results import EvaluationResults, EvaluationSet, Role
from hometune.parakeet.model import script

MAX_NOISY_CLIP_COUNT = 100


def create_dictation_results(
    sets: list[EvaluationSet],
    names: Sequence[str],
    seed: int,
    find_products: Callable[[str], list[str]] = metrics.find_product_names,
) -> EvaluationResults:
    # The seed differs from that of training, so the acoustic conditions are held out too.
    noisy = [
        script.augment_clip(clip, "strong", seed + 1) for clip in sample_evenly(sets[0].clips, MAX_NOISY_CLIP_COUNT)
    ]
    noisy_set = EvaluationSet(f"{sets[0].name} with reverb and noise", noisy, Role.NOISY)
    exact_metrics = [metrics.make_exact_match_metric("product recall", find_products), metrics.NUMBER_RECALL]
    return EvaluationResults([sets[0], noisy_set, *sets[1:]], names, target_metrics=exact_metrics)
