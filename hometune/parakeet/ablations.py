"""`13 --study`: each ablation trains several small models and plots their held-out WER."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hometune import common, runs
from hometune.common import Clip, Estimate, InputError, Report, Splits, Table, format_estimate
from hometune.data.splits import list_speakers
from hometune.evaluation import reports
from hometune.evaluation.results import BASE
from hometune.parakeet import training
from hometune.parakeet.model import Parakeet, script

TRAIN_CLIP_COUNT, TEST_CLIP_COUNT = 120, 80
MAX_SPEAKER_COUNT = 4  # in the ablation of speakers, which trains one model for each
WEIGHT_RECIPES = {
    "full fine-tuning": script.FULL,
    "LoRA on all layers": script.ALL_LAYERS,
    "LoRA on the top 6 layers": script.TOP_LAYERS,
    "LoRA on the top 2 layers": script.Recipe(layer_count=2),
    "predictor and joint": script.Recipe(0, 0, ("decoder", "joint"), learning_rate=3e-4),
}

Scores = dict[str, dict[str, Estimate]]  # by row, then by column


class Ablation:
    def __init__(
        self, run: runs.Run, base: Parakeet, recipe: Any, splits: Splits[Clip], replay: Sequence[Clip]
    ) -> None:
        self.run, self.base, self.recipe, self.replay = run, base, recipe, replay
        self.clip_count, test = TRAIN_CLIP_COUNT // (5 if run.config.quick else 1), splits.test or splits.development
        self.test, self.clips_by_speaker = test[:: max(1, len(test) // TEST_CLIP_COUNT)], defaultdict(list)
        for clip in splits.train:
            self.clips_by_speaker[clip.speaker].append(clip)

    def sample_clips(self, count: int, speaker_count: int | None = None) -> list[Clip]:
        rounds = itertools.zip_longest(*list(self.clips_by_speaker.values())[:speaker_count])
        return [clip for clips in rounds for clip in clips if clip][:count]

    def train(self, label: str, clips: Sequence[Clip], recipe: Any = None) -> Parakeet:
        recipe, clips = recipe or self.recipe, [*clips, *self.replay[: len(clips) // 5]]
        with self.run.time_stage(f"training: {label}"):
            student = training.train_student(label, self.base, clips, recipe, self.run.get_settings())
        return training.merge_student(self.base, recipe, student, 1.0)

    def compare_models(
        self, loaders: Mapping[str, Callable[[], Parakeet]], sets: Mapping[str, list[Clip]]
    ) -> tuple[Scores, list[str]]:
        """Score each model on each set, and pair it with the first. One model is in memory at a time."""
        clips = list(itertools.chain(*sets.values()))
        loaders = {BASE: functools.partial(training.cache_top_layers, self.base), **loaders}
        rows = {row: load().transcribe(clips, is_exact=False) for row, load in loaders.items()}
        scores = {row: {name: common.measure_rate(sets[name], rows[row]) for name in sets} for row in rows}
        _, first, *others = rows
        changes = {
            (name, row): common.measure_change(sets[name], rows[row], rows[first]) for name in sets for row in others
        }
        return scores, [
            f"{name}, {row} against {first}: {format_estimate(c, True).detail}." for (name, row), c in changes.items()
        ]

    def ablate_speakers(self) -> tuple[Scores, list[str]]:
        speakers = list(self.clips_by_speaker)[:MAX_SPEAKER_COUNT]
        pool = [clip for speaker in speakers for clip in self.clips_by_speaker[speaker]]
        indices = common.split_by_phrase([[0, 2]] * len(pool), [clip.phrase for clip in pool], self.run.config.seed)
        train, _, test = ({s: [pool[i] for i in part if pool[i].speaker == s] for s in speakers} for part in indices)
        all_test, unseen, seen = list(itertools.chain(*test.values())), dict[Clip, str](), dict[Clip, str]()
        for held_out, trained_on in zip(speakers, [*speakers[1:], speakers[0]], strict=True):
            count = self.clip_count // (len(speakers) - 1)
            model = self.train(f"without {held_out}", [c for s in speakers if s != held_out for c in train[s][:count]])
            unseen |= model.transcribe(test[held_out], is_exact=False)
            seen |= model.transcribe(test[trained_on], is_exact=False)
        base = training.cache_top_layers(self.base).transcribe(all_test, is_exact=False)
        columns = {BASE: base, "held-out speaker": unseen, "speaker in training": seen}
        rows = {name: clips for name, clips in (test | {"all": all_test}).items() if clips}
        scores = {row: {name: common.measure_rate(rows[row], columns[name]) for name in columns} for row in rows}
        change = format_estimate(common.measure_change(all_test, seen, unseen), is_change=True).detail
        return scores, [f"The phrases are held out in both cases. Training on the speaker changes WER by {change}."]

    def ablate_data(self) -> tuple[Scores, list[str]]:
        loaders = {}
        for speaker_count, quarters in [(2, 2), (2, 4), (4, 4), (2, 6), (6, 6)]:
            clips = self.sample_clips(quarters * (self.clip_count // 4), speaker_count)
            label = f"{len(clips)} clips by {len(list_speakers(clips))} voices"
            loaders[label] = functools.partial(self.train, label, clips)
        return self.compare_models(loaders, {"WER": self.test})

    def compare_recipes(self, recipes: Mapping[str, Any], sets: Mapping[str, list[Clip]]) -> tuple[Scores, list[str]]:
        clips = self.sample_clips(self.clip_count)
        return self.compare_models(
            {row: functools.partial(self.train, row, clips, recipes[row]) for row in recipes}, sets
        )

    def ablate_augmentation(self) -> tuple[Scores, list[str]]:
        recipes = {
            level: dataclasses.replace(self.recipe, augmentation=level) for level in ("off", *common.AUGMENTATIONS)
        }
        noisy = [script.augment_clip(clip, "strong", self.run.config.seed + 1) for clip in self.test]
        return self.compare_recipes(recipes, {"clean WER": self.test, "noisy WER": noisy})

    def ablate_weights(self) -> tuple[Scores, list[str]]:
        return self.compare_recipes(WEIGHT_RECIPES, {"WER": self.test})


STUDIES = {
    "speakers": ("How much does speaker leakage lower the WER?", Ablation.ablate_speakers),
    "data": ("More phrases from the same voices, or more voices?", Ablation.ablate_data),
    "distortion": ("What does augmentation gain in noise, and cost on clean audio?", Ablation.ablate_augmentation),
    "weights": ("Which is the cheapest set of weights that matches full fine-tuning?", Ablation.ablate_weights),
}


def check_speaker_count(study: str | None, speaker_count: int) -> None:
    if study == "speakers" and speaker_count < 2:
        raise InputError(f"--study speakers needs at least 2 named training speakers, and has {speaker_count}.")


def plot_scores(path: Path, title: str, scores: Scores) -> None:
    axes, columns = reports.create_axes(8), list(next(iter(scores.values())))
    for index, column in enumerate(columns):
        estimates, height = [row[column] for row in scores.values()], 0.8 / len(columns)
        positions = [row + height * (index + 0.5) - 0.4 for row in range(len(scores))]
        error_bars = reports.get_error_bars(estimates)
        axes.barh(positions, [each.value for each in estimates], height, xerr=error_bars, capsize=2, label=column)
    axes.set_yticks(range(len(scores)), list(scores))
    axes.set(xlabel="Held-out WER, %, with 95% intervals", title=title)
    axes.invert_yaxis()
    if len(columns) > 1:
        axes.figure.legend(loc="outside lower center", ncols=len(columns))
    axes.figure.savefig(path)


def run_study(study: str, ablation: Ablation) -> Report:
    question, ablate = STUDIES[study]
    scores, findings = ablate(ablation)
    plot_scores(ablation.run.staging_directory / f"{study}.png", question, scores)
    rows = [[name, *map(format_estimate, row.values())] for name, row in scores.items()]
    note = f"Each model has alpha 1 and trains on {ablation.clip_count} clips unless its row says otherwise."
    table = Table(question, ["", *next(iter(scores.values()))], rows, findings)
    return Report([table], {}, [note], reasons=["An ablation saves no model."])
