"""`hometune 12c`: the script's recipes on a user's names and recordings."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from hometune import common, hub, recipes, recognizers, runs
from hometune.common import Clip, Report, Splits
from hometune.config import SpeechConfig
from hometune.data import name_dataset, synthesis, truecasing
from hometune.data.names import Name
from hometune.data.recordings import summarize_recordings
from hometune.evaluation import reports, speech_report
from hometune.evaluation.cross_validation import iterate_folds
from hometune.evaluation.results import BASE, EvaluationResults, build_sets
from hometune.resources import Cost
from hometune.speech_job import SpeechJob
from hometune.whisper import checks
from hometune.whisper.encoder import Precision, script
from hometune.whisper.model import MAX_PROMPT_TOKENS, Whisper, load_model, load_processor

PROMPT, FULL, LORA = "names as a prompt", "full decoder", "LoRA"
LARGER_MODELS = {384: "openai/whisper-base", 512: "openai/whisper-small"}  # by the hidden size of the base model
RECORDING_LORA_SCALES = (1.0, 0.75, 0.5)
FULL_STEP_COUNT = 300


def train_lora(base: Whisper, clips: Sequence[Clip], names: Sequence[str], settings: common.Settings) -> Any:
    encode = base.get_encode(Precision.SUBSAMPLED)
    return script.train_lora(base.model, base.tokenizer, clips, names, encode, base.tensor_cache, settings)


def train_full_decoder(base: Whisper, clips: Sequence[Clip], settings: common.Settings) -> Any:
    step_count, encode = settings.steps or (12 if settings.quick else FULL_STEP_COUNT), base.get_encode(Precision.MIXED)
    return script.train_full_decoder(base.model, base.tokenizer, clips, encode, step_count, settings)


def select_lora_scale(base: Whisper, student: Any, development: Sequence[Clip], names: Sequence[str]) -> float:
    def transcribe_at(scale: float) -> common.Hypotheses:
        return base.merge_student(student, scale).transcribe(development, precision=Precision.SUBSAMPLED)

    common.log("Selecting the LoRA scale on development data")
    scales = script.NAME_LORA_SCALES if names else RECORDING_LORA_SCALES
    return script.select_lora_scale(transcribe_at, scales, development, names)


class Job(SpeechJob):
    def __init__(self, config: SpeechConfig) -> None:
        self.whisper = load_processor(config.model, config.language)
        config = dataclasses.replace(config, language=self.whisper.language)
        default_names = [] if config.data else list(map(Name, script.NAMES))
        super().__init__(config, script.WINDOW_SECONDS, self.whisper.find_text_problem, default_names)
        # Recordings may be in any language. If it has no built-in sentences, the replay data is English.
        self.tts_language = config.language if config.language in synthesis.LANGUAGES else "en"

    @functools.cached_property
    def voices(self) -> Splits[common.Voice]:
        return name_dataset.select_voices(self.tts_language, self.config.quick)

    @functools.cached_property
    def base(self) -> Whisper:
        return load_model(self.whisper, self.device)

    def estimate_cost(self) -> Cost:
        """The factors are the frames and tokens that pass through the weights per second of audio, over all epochs."""
        config = hub.read_config(hub.download_files(self.whisper.name, hub.CONFIG_PATTERNS))
        encoder_size = 12 * config["encoder_layers"] * config["d_model"] ** 2
        decoder_size = (16 * config["decoder_layers"] * config["d_model"] + config["vocab_size"]) * config["d_model"]
        synthetic, train, test = self.measure_speech()
        flops = 2 * (synthetic + train) * (300 * encoder_size + 100 * decoder_size) + 3000 * test * encoder_size
        weight_bytes = 5 * (encoder_size + decoder_size) + (16 if self.config.trains_baselines else 4) * decoder_size
        return Cost(0.5 + weight_bytes / 1e9, (2 if self.config.trains_baselines else 1) * flops / 1e12, synthetic)

    def hash_inputs(self) -> str:
        return common.compute_hash(self.base.key, self.names, self.recordings.compute_hash(), self.voices)

    def score_untrained_baselines(self, results: EvaluationResults) -> list[str]:
        """Add the base model, a prompt with the names and a larger model to `results`, and return notes."""
        results.add_row(BASE, self.base.transcribe)
        prompt = ", ".join(self.name_texts) + "."
        if self.names:
            results.add_row(PROMPT, functools.partial(self.base.transcribe, prompt=prompt))
        if self.config.trains_baselines and (name := LARGER_MODELS.get(self.base.model.config.d_model)):
            results.add_row(
                name.split("/")[1], load_model(load_processor(name, self.config.language), self.device).transcribe
            )
        is_truncated = len(self.base.tokenizer.get_prompt_ids(prompt)) > MAX_PROMPT_TOKENS
        return ["The names exceed Whisper's prompt length, so that row got the first ones."] if is_truncated else []

    def train(self, run: runs.Run) -> Report:
        run.record_training_clips(self.recordings.train)
        config, base, names = self.config, self.base, self.name_texts
        with run.time_stage("preparing speech"):
            tts_config = dataclasses.replace(config, language=self.tts_language)
            synthetic = name_dataset.build_dataset(self.names, self.voices, self.recordings, tts_config)
            transcribe_quickly = functools.partial(base.transcribe, precision=Precision.SUBSAMPLED)
            folds, notes = truecasing.restore_folds(self.recordings.folds, transcribe_quickly, names)
        general = [clip for clip in synthetic.test if clip.kind == name_dataset.GENERAL]
        sets = build_sets(self.recordings, [clip for clip in synthetic.test if clip not in general], general)
        results = EvaluationResults(sets, names, targets_names=not config.data)
        with run.time_stage("scoring"):
            notes += self.score_untrained_baselines(results)
        for fold_index, splits in iterate_folds(folds, synthetic, results.get_clips()):
            settings, models = run.get_settings(fold_index), {}
            if config.trains_baselines:
                with run.time_stage("training the full decoder"):
                    models[FULL] = base.merge_student(train_full_decoder(base, splits.train, settings))
            with run.time_stage("training LoRA"):
                student = train_lora(base, splits.train, self.name_forms, settings)
            with run.time_stage("scoring"):
                lora_scale = select_lora_scale(base, student, splits.development, self.name_forms)
                models[LORA] = base.merge_student(student, lora_scale)
                for row, model in models.items():
                    results.add_row(row, model.transcribe, splits.test)
        with run.time_stage("checks"):
            common.log("Checking silence, timestamps and long-form audio")
            source = checks.select_source(results)
            check_rows = {row: checks.run_checks(m, source, config.quick) for row, m in ({BASE: base} | models).items()}

        report = speech_report.build_report(
            results, LORA, run.staging_directory, checks.build_gates(check_rows[LORA], check_rows[BASE])
        )
        report.tables += [checks.build_table(check_rows, source.name), *summarize_recordings(self.recordings)]
        report.notes = [*self.recordings.notes, *notes]
        if names:
            report.notes.append(speech_report.compare_with_baseline(results, LORA, PROMPT))
        self.save_model(run, report, student, lora_scale, splits.train)
        return report

    def save_model(self, run: runs.Run, report: Report, student: Any, lora_scale: float, clips: Sequence[Clip]) -> None:
        base_description, directory = hub.describe_model(self.base.name), run.staging_directory
        counts = {
            "recordings": sum(not clip.synthetic for clip in clips),
            "synthetic clips": sum(clip.synthetic for clip in clips),
            "synthetic voices": len(self.voices.train),
            "trained parameters": sum(p.numel() for p in common.get_trainable_parameters(student).values()),
        }
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        report.notes.append(f"Fine-tuned {base_description['model']} at LoRA scale {lora_scale}: {summary}.")
        report.details |= {"voices": synthesis.describe_voices(self.voices), "base": base_description}
        common.set_lora_strength(student, lora_scale)
        common.save_lora(student, directory / "adapter", base_description["model"])
        script.save_model(self.base.merge_student(student, lora_scale).model, self.base.processor, directory / "model")
        reports.write_model_card(directory / "model", report, counts)


def use_run(config: SpeechConfig) -> None:
    recognizers.print_transcripts(config, recipes.WHISPER)
