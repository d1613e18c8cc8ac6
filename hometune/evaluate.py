"""`hometune eval`: score models on recordings without training, with the same scoring as a training run."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hometune import common, files, recognizers, run_lookup, runs
from hometune.common import Clip, InputError, Report, Table, format_estimate
from hometune.config import EvaluationConfig
from hometune.data.names import read_names
from hometune.data.recordings import Constraints, read_recordings, summarize_recordings
from hometune.data.splits import Recordings, list_speakers
from hometune.evaluation import gates, speech_report
from hometune.evaluation.gates import Gate, Requirement
from hometune.evaluation.results import EvaluationResults, build_sets
from hometune.keywords import command as keyword_command
from hometune.keywords import listen
from hometune.keywords import report as keyword_report
from hometune.parakeet.evaluation import create_dictation_results
from hometune.parakeet.model import MAX_SECONDS, Parakeet
from hometune.whisper import checks
from hometune.whisper.model import Whisper


def make_labels(names: Sequence[str]) -> list[str]:
    """Return the last part of each name, numbered if those are not distinct."""
    labels = [Path(name).resolve().name if name != "latest" else name for name in names]
    return labels if len(set(labels)) == len(labels) else [f"{n}: {label}" for n, label in enumerate(labels, 1)]


def build_leakage_gates(label: str, location: str, recordings: Recordings) -> list[Gate]:
    """A run lists the recordings and speakers that it was trained on. They are no evidence for it."""
    with contextlib.suppress(OSError, ValueError):
        trained = json.loads(Path(location).with_name(runs.TRAINING_CLIPS_NAME).read_bytes())
        keys = {clip.key for clips in recordings.get_sets().values() for clip in clips}
        if count := len(keys & set(trained["keys"])):
            return [Gate(f"{label} was trained on {count} of these recordings. Test on others.")]
        if speakers := sorted(set(list_speakers(recordings.test)) & set(trained["speakers"])):
            return [Gate(f"{label} was trained on the test speakers {', '.join(speakers[:9])}. Test on others.")]
    return []


class EvaluationJob:
    """The verdict is that of the last model against the first."""

    recordings: Recordings

    def __init__(self, config: EvaluationConfig, locations: Sequence[str]) -> None:
        self.config, self.locations = config, dict(zip(make_labels(config.models), locations, strict=True))

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        return summarize_recordings(self.recordings), self.recordings.notes

    def finish_report(self, report: Report, gates_by_label: dict[str, list[Gate]]) -> Report:
        for label, model_gates in gates_by_label.items():
            model_gates += build_leakage_gates(label, self.locations[label], self.recordings)
        rows = [[label, gates.decide_verdict(model_gates)[0]] for label, model_gates in gates_by_label.items()]
        *_, (label, last_gates) = gates_by_label.items()
        gates.apply_verdict(report, last_gates)
        tables, notes = self.summarize_inputs()
        report.tables += [*tables, *([Table("Verdicts", ["model", "verdict"], rows)] if rows[1:] else [])]
        report.notes += [*notes, f"The verdict is that of {label}."]
        report.details["models"] = dict(zip(self.locations, self.config.models, strict=True))
        return report


class SpeechEvaluation(EvaluationJob):
    def __init__(self, config: EvaluationConfig, locations: Sequence[str]) -> None:
        super().__init__(config, locations)
        saved_languages = [recognizers.load_processor(location).language for location in locations]
        language = config.language or next((each for each in saved_languages if each != "en"), "en")
        self.models = {label: recognizers.load_processor(each, "", language) for label, each in self.locations.items()}
        self.names = [name.text for name in read_names(config.names, language)] if config.names else []
        max_seconds = 30 if any(isinstance(model, Whisper) for model in self.models.values()) else MAX_SECONDS
        self.recordings = read_recordings(
            dataclasses.replace(config, language=language), Constraints(max_seconds, names=self.names)
        )

    def hash_inputs(self) -> str:
        keys = {label: [model.key, model.language] for label, model in self.models.items()}
        return common.compute_hash(list(keys.items()), self.names, self.recordings.compute_hash())

    def create_results(self) -> EvaluationResults:
        sets, (*_, last_model) = build_sets(self.recordings), self.models.values()
        if isinstance(last_model, Parakeet) and not self.names:
            return create_dictation_results(sets, [], self.config.seed)
        results = EvaluationResults(sets, self.names, targets_names=bool(self.names))
        if self.names and not any(results.matcher.find_names(clip.text) for clip in results.target.clips):
            raise InputError("No transcript in --test-data contains one of the --names.")
        return results

    def train(self, run: runs.Run) -> Report:
        results, check_rows, (first, *others) = self.create_results(), {}, self.models
        for label, recognizer in self.models.items():  # One model is in memory at a time.
            with run.time_stage(f"scoring {label}"):
                model = recognizers.load_model(recognizer, common.select_device(self.config.device))
                results.add_row(label, model.transcribe)
                if isinstance(model, Whisper):
                    check_rows[label] = checks.run_checks(model, checks.select_source(results), self.config.quick)
        gates_by_label = {label: results.build_gates(label) for label in others}
        for label in others:
            if {first, label} <= set(check_rows):
                gates_by_label[label] += checks.build_gates(check_rows[label], check_rows[first])
        report = speech_report.build_report(results, [first, *others][-1], run.staging_directory)
        report.tables += [checks.build_table(check_rows, checks.select_source(results).name)] if check_rows else []
        unpaired = {first: [Gate("A verdict needs a baseline. Name the base model or the previous version first.")]}
        return self.finish_report(report, gates_by_label or unpaired)


class KeywordEvaluation(EvaluationJob):
    def __init__(self, config: EvaluationConfig, locations: Sequence[str]) -> None:
        super().__init__(config, locations)
        self.spotters = {label: listen.load_spotter(location) for label, location in self.locations.items()}
        if len({frozenset(spotter.words) for spotter in self.spotters.values()}) > 1 or config.names:
            raise InputError("Keyword models must detect the same words to be compared, and take no --names.")
        self.recordings = read_recordings(
            dataclasses.replace(config, language=config.language or "en"), keyword_command.CONSTRAINTS
        )

    def hash_inputs(self) -> str:
        checksums = [files.compute_sha256(Path(location)) for location in self.locations.values()]
        return common.compute_hash(list(self.locations), checksums, self.recordings.compute_hash())

    def train(self, run: runs.Run) -> Report:
        rows, cells, gates_by_label = dict[str, Any](), [], {}
        for label, spotter in self.spotters.items():
            results = rows[label] = keyword_report.KeywordResults(
                spotter.words, [], self.recordings, spotter.wake_phrase or ""
            )
            with run.time_stage(f"scoring {label}"):
                results.run_detector(spotter, [*self.recordings.test, *results.get_regression_clips()])
            first = next(iter(rows.values()))

            def count_detected(clip: Clip, text: str) -> tuple[int, int]:
                return int(text == first.get_keyword(clip)), int(bool(first.get_keyword(clip)))  # noqa: B023

            after, before = ({c: " ".join(d.words) for c, d in each.detections.items()} for each in (results, first))
            change = common.measure_change(self.recordings.test, after, before, count_detected)
            gate = Gate("Change in recall from the first model", change, 0, True, Requirement.NONE, is_change=True)
            gates_by_label[label] = [*keyword_report.build_gates(results), gate]
            kept = results.get_regression_clips()
            false_alarms = format_estimate(results.measure_false_alarms(kept)) if kept else "-"
            rates = map(format_estimate, results.measure_rates(self.recordings.test))
            cells.append([label, *rates, false_alarms, "" if results is first else format_estimate(change, True)])
        report = keyword_report.build_report(results, spotter.word_thresholds, run.staging_directory)
        columns = [
            "model",
            "closed-set accuracy",
            "recall",
            "false accept rate",
            "false alarms per hour",
            "recall change",
        ]
        report.tables[:0] = [Table("All models", columns, cells)] if cells[1:] else []
        return self.finish_report(report, gates_by_label)


def find_keyword_model(name: str) -> str | None:
    directory = run_lookup.find_run(name)[0] if name == "latest" else Path(name)
    candidates = (directory, directory / "model.onnx", directory / "current" / "model.onnx")
    return next((str(path) for path in candidates if path.suffix == ".onnx" and path.is_file()), None)


def create_job(config: EvaluationConfig) -> runs.Job:
    keyword_models = [location for name in config.models if (location := find_keyword_model(name))]
    if not keyword_models:
        return SpeechEvaluation(config, list(map(recognizers.resolve_model, config.models)))
    if len(keyword_models) < len(config.models):
        raise InputError("Keyword models cannot be compared with speech recognizers.")
    return KeywordEvaluation(config, keyword_models)
