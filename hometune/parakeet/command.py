"""`hometune 13`: the script's recipes on the built-in dictation dataset, or on a user's names and recordings."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from hometune import common, hub, recipes, recognizers, runs
from hometune.common import Clip, InputError, Report, Splits, Table
from hometune.config import ParakeetConfig, SpeechConfig
from hometune.data import name_dataset, synthesis, truecasing
from hometune.data.recordings import summarize_recordings
from hometune.data.splits import list_speakers, sample_evenly
from hometune.evaluation import metrics, reports, speech_report
from hometune.evaluation.cross_validation import iterate_folds
from hometune.evaluation.results import BASE, PREVIOUS, EvaluationResults, build_sets
from hometune.parakeet import ablations, dataset, name_experiment, names, training
from hometune.parakeet.evaluation import create_dictation_results
from hometune.parakeet.model import (
    MAX_SECONDS,
    SECONDS_PER_FRAME,
    Parakeet,
    describe_equivalents,
    load_model,
    load_processor,
    script,
)
from hometune.resources import Cost
from hometune.speech_job import SpeechJob

BEST = "best candidate"
MAX_NAME_REPLAY_CLIPS = 200


class Job(SpeechJob):
    config: ParakeetConfig

    def __init__(self, config: ParakeetConfig) -> None:
        config = dataclasses.replace(config, language=config.language or ("en" if config.names else "ru"))
        if config.names and (config.study or (not config.data and (config.full or config.layers))):
            raise InputError(
                "--names has its own recipe. --layers and --full apply to --data, and --study to no names."
            )
        self.parakeet = load_processor(config.model, config.language)
        self.previous = (
            recognizers.load_processor(config.previous, recipes.PARAKEET, config.language) if config.previous else None
        )
        super().__init__(config, MAX_SECONDS, self.parakeet.find_text_problem, default_names=[])
        recorded = [clip for splits in self.recordings.folds for clip in splits.train]
        self.parakeet = self.parakeet.add_symbols([*self.name_texts, *(clip.text for clip in recorded)])
        self.name_voices = name_dataset.select_voices(config.language, config.quick) if self.names else None
        is_built_in = not (config.data or self.names)
        self.dictation_voices = {config.language: dataset.select_voices(config.language)} if is_built_in else {}
        speakers = [voice for voices in self.dictation_voices.values() for voice in voices.train]
        ablations.check_speaker_count(config.study, len(speakers or list_speakers(self.recordings.train)))

    @functools.cached_property
    def base(self) -> Parakeet:
        return load_model(self.parakeet, self.device)

    @functools.cached_property
    def replay_voices(self) -> dict[str, Splits[common.Voice]]:
        """The name dataset has general speech of its own language, so it needs replay data in the other only."""
        voices, is_names_only = dataset.select_replay_voices(self.dictation_voices), self.names and not self.config.data
        return {key: each for key, each in voices.items() if not is_names_only or key != self.config.language}

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        tables, notes = super().summarize_inputs()
        return tables, notes + self.describe_vocabulary(self.recordings.train)

    def describe_vocabulary(self, clips: Sequence[Clip]) -> list[str]:
        added = " ".join(self.parakeet.symbol_ids)
        return describe_equivalents(clips) + ([f"These symbols are added to the vocabulary: {added}"] if added else [])

    def estimate_cost(self) -> Cost:
        """Counted in passes through the encoder, which has nearly all of the weights."""
        config = self.config
        encoder = hub.read_config(hub.download_files(config.model, hub.CONFIG_PATTERNS))["encoder_config"]
        size = 24 * encoder["num_hidden_layers"] * encoder["hidden_size"] ** 2
        synthetic, train, test = self.measure_speech(name_experiment.NEGATIVE_STRIDE)
        pass_seconds = 1.3 * synthetic + (8 if config.full or config.layers == "all" else 3.5) * train + 1.2 * test
        if self.dictation_voices:
            synthetic = 300 if config.quick else 2500
            pass_seconds += 10 * synthetic
        bytes_per_weight = 22 if config.full else 9 if config.layers == "all" or self.dictation_voices else 8
        return Cost(bytes_per_weight * size / 1e9, 2 * size * pass_seconds / SECONDS_PER_FRAME / 1e12, synthetic)

    def hash_inputs(self) -> str:
        keys = [self.base.key, self.previous and self.previous.key, self.recordings.compute_hash()]
        return common.compute_hash(keys, self.names, self.name_voices, self.dictation_voices, self.replay_voices)

    def prepare_speech(self) -> tuple[list[Splits[Clip]], Splits[Clip], list[str]]:
        """Return the folds of the target data, the replay data, and notes."""
        config, recordings = self.config, self.recordings
        if config.data:
            transcribe = functools.partial(training.cache_top_layers(self.base).transcribe, is_exact=False)
            folds, notes = truecasing.restore_folds(recordings.folds, transcribe, self.name_texts)
        elif self.names:
            folds, notes = recordings.folds, []
        else:
            voices = self.dictation_voices[config.language]
            folds = [dataset.build_dictation(config.language, voices, recordings, config.quick, config.seed)]
            engine, *others = {voice.engine for voice in itertools.chain(*voices)}
            notes = [] if others else [f"All voices are from {engine}, so this shows adaptation to that engine only."]
        held_out = folds[-1].development + folds[-1].test
        replay = dataset.build_replay(self.replay_voices, held_out, recordings, config.quick, config.seed)
        return folds, replay, [*recordings.notes, *notes, *self.describe_vocabulary(folds[-1].train)]

    def create_results(self, synthetic_test: Sequence[Clip], general: Sequence[Clip]) -> EvaluationResults:
        sets, seed = build_sets(self.recordings, synthetic_test, general), self.config.seed
        if self.config.data:
            return create_dictation_results(sets, self.name_texts, seed)
        if self.names:
            return EvaluationResults(sets, self.name_texts, targets_names=True)
        products = metrics.NameMatcher([text for text, _ in dataset.read_spellings(self.config.language, "product")])
        return create_dictation_results(sets, [], seed, products.pattern.findall)

    def train(self, run: runs.Run) -> Report:
        run.record_training_clips(self.recordings.train)
        config, base = self.config, self.base
        with run.time_stage("preparing speech"):
            folds, replay, notes = self.prepare_speech()
        if config.study:
            recipe = training.select_recipe(base, folds[-1].development, config)
            report = ablations.run_study(config.study, ablations.Ablation(run, base, recipe, folds[-1], replay.train))
        elif self.name_voices:
            report = self.run_name_experiment(run, folds, replay, self.name_voices)
        else:
            results = self.create_results([] if config.data else folds[-1].test, replay.test)
            self.score_baselines(run, results, training.cache_top_layers(base))
            report = self.run_dictation_experiment(run, base, folds, replay, results)
        report.notes = notes + report.notes
        splits = folds[-1]._asdict() | {"rehearsal": replay.train}
        voices = {name: list_speakers(clip for clip in clips if clip.synthetic) for name, clips in splits.items()}
        report.details["voices"] = voices | (synthesis.describe_voices(self.name_voices) if self.name_voices else {})
        return report

    def score_baselines(self, run: runs.Run, results: EvaluationResults, base: Parakeet) -> None:
        with run.time_stage("scoring"):
            results.add_row(BASE, base.transcribe)
            if self.previous:
                results.add_row(PREVIOUS, recognizers.load_model(self.previous, self.device).transcribe)

    def run_name_experiment(
        self, run: runs.Run, folds: list[Splits[Clip]], replay: Splits[Clip], voices: Splits[common.Voice]
    ) -> Report:
        """With --data, dictation is trained afterwards, with name clips as replay data so that the names stay."""
        config, base = self.config, self.base
        with run.time_stage("preparing speech"):
            splits = name_dataset.build_dataset(
                self.names, voices, self.recordings, config, name_experiment.NEGATIVE_STRIDE
            )
        general = [clip for clip in splits.test if clip.kind == name_dataset.GENERAL]
        foreign = Splits(*([clip for clip in clips if clip.language != config.language] for clips in replay))
        results = self.create_results([clip for clip in splits.test if clip not in general], general + foreign.test)
        self.score_baselines(run, results, names.cache_frozen_layers(base))
        with run.time_stage("scoring"):
            boosted = name_experiment.select_boosting(base, splits.development, results.matcher)
            results.add_row(name_experiment.BOOSTING, boosted)
        splits = splits._replace(train=splits.train + foreign.train)
        model, description = name_experiment.train_names(run, base, splits, results.matcher)
        if config.data:
            with_names = sample_evenly([c for c in splits.train if c.kind == name_dataset.NAME], MAX_NAME_REPLAY_CLIPS)
            replay.train.extend(dataclasses.replace(clip, kind=script.REPLAY) for clip in with_names)
            report = self.run_dictation_experiment(run, model.as_base(), folds, replay, results)
        else:
            with run.time_stage("scoring"):
                results.add_row(name_experiment.NAMES, model.transcribe)
            report = self.build_report(run, results, name_experiment.NAMES)
            self.save_model(run, report, model, {"names": len(self.names), "synthetic clips": len(splits.train)})
        report.notes += [
            f"The names were trained with {description}.",
            speech_report.compare_with_baseline(results, [*results.rows][-1], name_experiment.BOOSTING),
        ]
        return report

    def train_candidates(
        self, run: runs.Run, base: Parakeet, recipe: Any, splits: Splits[Clip], fold_index: int
    ) -> list[Any]:
        variants = [("augmented", recipe, script.ALPHAS)]
        if self.config.trains_baselines:
            clean_recipe = dataclasses.replace(recipe, augmentation="off")
            variants = [("clean", clean_recipe, script.ALPHAS), ("augmented", recipe, script.ALPHAS[1:])]
        candidates = []
        for label, variant, alphas in variants:
            with run.time_stage("training"):
                student = training.train_student(label, base, splits.train, variant, run.get_settings(fold_index))
            with run.time_stage("scoring"):
                candidates += training.score_candidates(label, base, recipe, student, alphas, splits.development)
        return candidates

    def run_dictation_experiment(
        self, run: runs.Run, base: Parakeet, folds: list[Splits[Clip]], replay: Splits[Clip], results: EvaluationResults
    ) -> Report:
        for fold_index, splits in iterate_folds(folds, replay, results.get_clips()):
            with run.time_stage("scoring"):
                recipe = training.select_recipe(base, folds[fold_index].development, self.config)
            candidates = self.train_candidates(run, base, recipe, splits, fold_index)
            best = script.select_best_candidate(candidates)
            rows = {candidate.label: candidate for candidate in candidates} if self.config.trains_baselines else {}
            best_row = best.label if rows and len(folds) == 1 else BEST  # Each fold selects its own.
            with run.time_stage("scoring"):
                for row, candidate in (rows | {best_row: best}).items():
                    model = training.merge_student(base, recipe, candidate.student, candidate.alpha)
                    results.add_row(row, model.transcribe, splits.test)

        report, clips = self.build_report(run, results, best_row), folds[-1].train
        scores = [[each.label, f"{each.wer:.1f}", "yes" if each.regresses else "no"] for each in candidates]
        report.tables += [Table("Development data", ["model", "WER", "general WER regresses"], scores)]
        counts = {
            "clips": len(clips),
            "minutes": round(sum(clip.seconds for clip in clips) / 60),
            "trained parameters": sum(p.numel() for p in common.get_trainable_parameters(best.student).values()),
        }
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        report.notes += [
            f"Dictation was trained with {training.describe_recipe(recipe, base.model)}: {summary}.",
            f"The best candidate on development data, saved as model/, is: {best.label}. Alpha is the weight of the "
            "fine-tuned model in its interpolation with the base model.",
        ]
        self.save_model(run, report, training.merge_student(base, recipe, best.student, best.alpha), counts)
        if recipe.rank and not self.names and not base.symbol_ids:  # Otherwise LoRA is not the whole change.
            common.set_lora_strength(best.student, best.alpha)
            common.save_lora(best.student, run.staging_directory / "adapter", report.details["base"]["model"])
        return report

    def build_report(self, run: runs.Run, results: EvaluationResults, row: str) -> Report:
        report = speech_report.build_report(results, row, run.staging_directory)
        report.tables += summarize_recordings(self.recordings)
        report.details["base"] = hub.describe_model(self.base.name)
        report.notes.append(f"The base model is {report.details['base']['model']}.")
        return report

    def save_model(self, run: runs.Run, report: Report, model: Parakeet, counts: dict[str, int]) -> None:
        model.save(run.staging_directory / "model")
        reports.write_model_card(run.staging_directory / "model", report, counts)


def use_run(config: SpeechConfig) -> None:
    recognizers.print_transcripts(config, recipes.PARAKEET)
