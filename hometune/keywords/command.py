"""`hometune 12b`: train a streaming keyword detector from typed phrases or recordings."""

import dataclasses
import functools
import statistics
from collections import Counter
from typing import Any

import numpy as np
import torch

from hometune import common, hub, runs
from hometune.common import SAMPLE_RATE, Clip, InputError, Report, Splits, Table
from hometune.config import KeywordConfig
from hometune.data import synthesis
from hometune.data.recordings import Constraints, read_recordings, summarize_recordings
from hometune.evaluation.cross_validation import iterate_folds
from hometune.keywords import background, dataset, export, listen, report, training, vocabulary, windows
from hometune.keywords.keyword_listener import Spotter
from hometune.keywords.windows import script
from hometune.resources import Cost

CONSTRAINTS = Constraints(max_seconds=3600, keywords=True)


class Job:
    def __init__(self, config: KeywordConfig) -> None:
        if config.threshold or config.mic or config.json:
            raise InputError("--threshold, --mic and --json go with --use.")
        self.config, self.is_typed = config, bool(config.words or config.wake) or not config.data
        # Recorded words may be in any language. If it has no voices here, the synthetic negatives are English.
        self.language = config.language if self.is_typed or config.compare or config.language == "ru" else "en"
        self.model_directory = hub.get_model_directory(config.model, ["config.json"], with_weights=False)
        hub.check_model_type(self.model_directory, "whisper", config.model)
        self.rejected = vocabulary.parse_words(config.reject, self.language) if config.reject else []
        self.words = vocabulary.parse_words(config.words, self.language) if config.words else script.WORDS
        if config.wake:
            wake_phrases = vocabulary.parse_words([config.wake], self.language)
            if len(wake_phrases) > 1 or not config.words:
                raise InputError("--wake takes one phrase, and needs --words. For wake phrases alone, use --words.")
            self.words = wake_phrases + self.words
        self.wake = self.words[0] if config.wake else ""
        self.recordings, self.voices = read_recordings(config, CONSTRAINTS), dataset.select_voices(self.language)
        if self.is_typed:
            vocabulary.check_homophones(self.words + self.rejected, self.language)
            durations = vocabulary.measure_durations(self.words, self.voices.train)
        else:
            self.words = vocabulary.get_recorded_words(self.recordings)
            durations = {word: self.measure_recorded_duration(word) for word in self.words}
        if len(set(map(vocabulary.normalize_word, self.words + self.rejected))) < len(self.words + self.rejected):
            raise InputError("A phrase may be in only one of --words, --wake and --reject.")
        self.window_samples = vocabulary.choose_window_samples(durations)
        self.background_files = background.list_background_files(config.background)
        tested = [clip for name, clips in self.recordings.get_sets().items() if name != "train" for clip in clips]
        if shared := {clip.source["file_hash"] for clip in tested} & set(self.background_files.values()):
            path = next(path for path, checksum in self.background_files.items() if checksum in shared)
            raise InputError(f"--background is trained on, but {path} is also a held-out recording.")
        self.background_chunks = background.sample_chunks(list(self.background_files), config.seed, config.skip_bad)

    def measure_recorded_duration(self, word: str) -> float:
        clips = [clip for clip in self.recordings.train if vocabulary.normalize_word(clip.text) == word][:10]
        return statistics.median(len(common.trim_silence(clip.load(), 20)) / SAMPLE_RATE for clip in clips)

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        sets, notes = (
            self.recordings.get_sets(),
            [*self.recordings.notes, f"The window is {self.window_samples / SAMPLE_RATE:g} s."],
        )
        counts = [Counter(vocabulary.get_label(clip, self.words) for clip in clips) for clips in sets.values()]
        labels = [*enumerate([*self.words, "other speech", "no speech"]), (None, "sentences with a word")]
        rows = [
            [name, *(str(count[label]) for count in counts)]
            for label, name in labels[: None if sets else len(self.words)]
        ]
        if self.is_typed:
            directory = self.config.out or common.RUNS_DIRECTORY / f"check-{common.compute_hash(self.words)[:12]}"
            paths = synthesis.save_previews(
                {text: text for text in self.words + self.rejected}, self.voices.train[0], directory
            )
            notes.append(f"A clip of each phrase is in {paths[0].parent}. If one sounds wrong, spell it as it sounds.")
        if self.background_chunks:
            notes.append(
                f"{sum(map(len, self.background_chunks)) / SAMPLE_RATE / 60:.1f} minutes of background audio are used."
            )
        return [
            Table("Words", ["word", *sets], rows),
            *summarize_recordings(self.recordings, lists_speakers=True),
        ], notes

    @functools.cached_property
    def encoder(self) -> Any:
        from transformers import WhisperModel

        directory = hub.get_model_directory(self.config.model, ["config.json"])
        return hub.load_pretrained(
            WhisperModel, directory, dtype=torch.float32, use_safetensors=True
        ).encoder.requires_grad_(False)

    def estimate_cost(self) -> Cost:
        """The features of all training windows stay in memory."""
        config, seconds = hub.read_config(self.model_directory), self.window_samples / SAMPLE_RATE
        size = 12 * config["encoder_layers"] * config["d_model"] ** 2
        count = training.count_windows(len(self.words), self.config.quick)
        feature_bytes = 4 * (count + 40 * len(self.background_chunks)) * seconds * (25 * config["d_model"] + 4000)
        flops = len(self.recordings.folds) * count * seconds * 100 * size
        return Cost((12 * size + feature_bytes) / 1e9, flops / 1e12, count / 6)

    def hash_inputs(self) -> str:
        model_key = hub.hash_model(hub.get_model_directory(self.config.model, ["config.json"]))
        return common.compute_hash(
            model_key, self.words, self.recordings.compute_hash(), self.voices, list(self.background_files.values())
        )

    def train_detector(self, run: runs.Run, fold_index: int, splits: Splits[Clip]) -> Spotter:
        config, trainer = self.config, training.Trainer(self.encoder, len(self.words), run.get_settings(fold_index))
        with run.time_stage("extracting features"):
            common.log("Extracting features")
            count = training.count_windows(len(self.words), config.quick)
            features = trainer.extract_features(
                windows.iterate_training_windows(splits.train, self.words, self.window_samples, count, config.seed)
            )
        held_out_count = len(self.background_chunks) // 5  # for the thresholds
        held_out_chunks, chunks = self.background_chunks[:held_out_count], self.background_chunks[held_out_count:]
        if chunks:
            with run.time_stage("mining hard negatives"):
                batches = training.batch_background(
                    background.cut_windows(chunks, self.window_samples), len(self.words)
                )
                features = trainer.mine_hard_negatives(features, trainer.extract_features(batches))
        with run.time_stage("training"):
            models = trainer.train_models(features, config.small)
        with run.time_stage("exporting"):
            path = run.staging_directory / "model.onnx"
            negatives = dataset.synthesize_calibration_speech(self.words, self.voices.train, self.language, config)
            negatives += [chunk.astype(np.float32) for chunk in held_out_chunks]
            return export.export_detector(models, self.words, self.wake, self.window_samples, negatives, path)

    def train(self, run: runs.Run) -> Report:
        run.record_training_clips(self.recordings.train)
        config = self.config
        with run.time_stage("preparing speech"):
            synthetic = dataset.build_dataset(
                self.words, self.rejected, self.voices, self.language, self.recordings, config, self.is_typed
            )
        results = report.KeywordResults(self.words, synthetic.test, self.recordings, self.wake)
        test_clips = [*synthetic.test, *self.recordings.test, *results.get_regression_clips()]
        for fold_index, splits in iterate_folds(self.recordings.folds, synthetic, test_clips):
            spotter = self.train_detector(run, fold_index, splits)
            with run.time_stage("scoring"):
                results.run_detector(spotter, splits.test)
        result = report.build_report(results, spotter.word_thresholds, run.staging_directory)
        if config.compare or not (config.words or config.data):
            with run.time_stage("comparison rows"):
                clips = script.build_dataset(self.words, self.language, config.quick, synthesis.fetch_speech)
                real = [
                    dataclasses.replace(c, text=word) for c in self.recordings.test if (word := results.get_keyword(c))
                ]
                result.tables[:0] = script.run_comparison(
                    self.encoder, clips, real, run.get_settings(), run.staging_directory
                ).tables
        megabytes = (run.staging_directory / "model.onnx").stat().st_size / 1e6
        result.tables += summarize_recordings(self.recordings)
        result.notes = [
            *self.recordings.notes,
            f"model.onnx ({megabytes:.1f} MB, window {self.window_samples / SAMPLE_RATE:g} s) detects: "
            f"{', '.join(self.words)}.",
            f"It was trained on {len(self.voices.train)} synthetic voices and {len(self.recordings.train)} recordings.",
        ]
        result.details |= {"voices": synthesis.describe_voices(self.voices), "base": hub.describe_model(config.model)}
        return result


def use_run(config: KeywordConfig) -> None:
    listen.print_detections(config.use, config.threshold, config.mic, config.json)
