"""Time to a fixed quality on held-out speakers: the Trainer with PEFT's LoRA, against hometune's default recipe.

Both sides get the same clips and the same precision. The stock side is scored on the test set every few steps, off the
clock, and stops the first time that it meets the goal. hometune trains its whole recipe, and selects its LoRA scale on
development data on the clock. A side that ends short of the goal says so.
"""

import copy
import dataclasses
import tempfile
import time

import parakeet_benchmarks
import torch
import whisper_benchmarks
from timing import preload_clips, time_call, use_empty_cache

import hometune
from hometune import common
from hometune.config import AudioConfig, ParakeetConfig
from hometune.data import name_dataset, recordings, truecasing
from hometune.data.names import Name, read_names
from hometune.data.splits import Recordings
from hometune.evaluation.metrics import NameMatcher
from hometune.parakeet import dataset, training
from hometune.whisper import command

NAME_COUNT, MIN_NAME_RECALL, MAX_FALSE_INSERTIONS = 16, 92.0, 1.0  # percent of the names, and of the clips
MAX_DICTATION_WER = 1.0
BATCH_SIZE, LEARNING_RATE = 8, 1e-3


def train_until_goal(model, collate, clips, score, trial, check_interval, max_steps):
    """Return the seconds that the Trainer takes until `score(model)` reports the goal, and its last report."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_pt_utils import LengthGroupedSampler

    class GoalCallback(TrainerCallback):
        scoring_seconds, remark = 0.0, ""

        def on_step_end(self, args, state, control, **_):
            if state.global_step % check_interval == 0:
                start_time = time.perf_counter()
                control.should_training_stop, scores = score(copy.deepcopy(model).merge_and_unload().eval())
                control.should_training_stop |= state.global_step >= max_steps
                self.remark = f"{state.global_step} steps of {BATCH_SIZE} clips: {scores}"
                self.scoring_seconds += time.perf_counter() - start_time

    class LengthSortedTrainer(Trainer):
        def _get_train_sampler(self, *_):
            return LengthGroupedSampler(BATCH_SIZE, lengths=[round(100 * clip.seconds) for clip in clips])

    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            warmup_steps=10,
            max_steps=max_steps,
            bf16=common.get_compute_dtype(trial.device) == torch.bfloat16,
            use_cpu=trial.device.type == "cpu",
            seed=trial.seed,
            remove_unused_columns=False,
            label_names=["labels"],
            save_strategy="no",
            disable_tqdm=True,
        )
        callback = GoalCallback()
        trainer = LengthSortedTrainer(model, arguments, collate, clips, callbacks=[callback])
        trainer.remove_callback(PrinterCallback)
        return time_call(trainer.train)[0] - callback.scoring_seconds, callback.remark


def describe_result(is_met, scores):
    return is_met, scores if is_met else f"{scores}; short of the goal"


def prepare_names(trial):
    """Return names, synthetic splits and a scoring function. Without the recordings, it scores synthetic voices."""
    directory = trial.recordings / "librispeech_clean"
    names = (
        read_names([directory / "names.txt"])[:NAME_COUNT]
        if directory.is_dir()
        else list(map(Name, command.script.NAMES))
    )
    splits = name_dataset.build_dataset(names, name_dataset.select_voices("en", False), Recordings(), AudioConfig())
    matcher, test = NameMatcher([name.text for name in names]), splits.test
    if directory.is_dir():
        test = recordings.read_clips([directory / "with_names.csv"], "en", recordings.Constraints(30), [], False)

    def score(whisper):
        hypotheses = whisper.transcribe(test)
        recall, insertions = (
            common.measure_rate(test, hypotheses, m.count) for m in (matcher.recall, matcher.insertions)
        )
        is_met = recall.value >= MIN_NAME_RECALL and insertions.value <= MAX_FALSE_INSERTIONS
        return describe_result(
            is_met, f"{recall.count}/{recall.total} names, {insertions.count} false in {len(test)} clips"
        )

    return [name.text for name in names], common.Splits(*map(preload_clips, splits)), score


def time_stock_whisper(trial):
    import peft
    from transformers import WhisperForConditionalGeneration

    base, script, (_, splits, score) = whisper_benchmarks.load_base(trial.device), command.script, prepare_names(trial)
    # Some hard negatives have a name in their text, which only distillation can use.
    clips = [c if c.kind == "name" else dataclasses.replace(c, text=c.source["spoken"]) for c in splits.train]
    torch.manual_seed(trial.seed)
    config = peft.LoraConfig(r=script.LORA_RANK, lora_alpha=2 * script.LORA_RANK, target_modules=script.LORA_PATTERN)
    model = peft.get_peft_model(WhisperForConditionalGeneration.from_pretrained(script.MODEL), config)

    def score_merged(merged):
        merged.model.decoder.requires_grad_(True)  # The trainable weights identify a model in the cache.
        return score(base.merge_student(hometune.accelerate(merged)))

    return train_until_goal(
        model,
        lambda batch: whisper_benchmarks.collate_clips(base.processor, batch),
        clips,
        score_merged,
        trial,
        40,
        400,
    )


def time_hometune_whisper(trial):
    base, (names, splits, score) = whisper_benchmarks.load_base(trial.device), prepare_names(trial)

    def train():
        student = command.train_lora(base, splits.train, names, common.Settings(seed=trial.seed))
        return base.merge_student(student, command.select_lora_scale(base, student, splits.development, names))

    with use_empty_cache():
        seconds, tuned = time_call(train)
    return seconds, score(tuned)[1]


def prepare_dictation(base, trial):
    config = ParakeetConfig(
        data=(trial.recordings / "dictation/train",), test_data=(trial.recordings / "dictation/test",), language="en"
    )
    folds = recordings.read_recordings(config, recordings.Constraints(120)).folds
    (splits,), _ = truecasing.restore_folds(folds, training.cache_top_layers(base).transcribe)

    def score(parakeet):
        wer = common.measure_rate(splits.test, parakeet.transcribe(splits.test))
        return describe_result(wer.value <= MAX_DICTATION_WER, f"{wer.count} errors in {wer.total} words")

    return common.Splits(*map(preload_clips, splits)), score


def time_stock_parakeet(trial):
    base = parakeet_benchmarks.load_base(trial.device)
    (splits, score), script = prepare_dictation(base, trial), training.script
    torch.manual_seed(trial.seed)
    model = parakeet_benchmarks.create_peft_model(trial.device, script.ALL_LAYERS.rank)
    model.train = lambda mode=True: model  # The Trainer would enable dropout, LayerDrop and BatchNorm updates.
    adapted = [
        name.removeprefix(common.PEFT_PREFIX) + ".weight" for name, m in model.named_modules() if hasattr(m, "lora_A")
    ]

    def collate(batch):
        return dict(base.processor([clip.load() for clip in batch], [clip.text for clip in batch], sampling_rate=16000))

    def score_merged(merged):
        return score(base.replace_weights({name: merged.get_parameter(name).detach() for name in adapted}, 0))

    return train_until_goal(model, collate, splits.train, score_merged, trial, 15, 180)


def time_hometune_parakeet(trial):
    base, config = parakeet_benchmarks.load_base(trial.device), ParakeetConfig(seed=trial.seed)
    (splits, score), script = prepare_dictation(base, trial), training.script
    replay = common.Splits(
        *map(preload_clips, dataset.build_replay(dataset.select_replay_voices({}), [], Recordings(), False, 0))
    )

    def train():
        recipe, development = (
            training.select_recipe(base, splits.development, config),
            splits.development + replay.development,
        )
        student = training.train_student("", base, splits.train + replay.train, recipe, config)
        best = script.select_best_candidate(
            training.score_candidates("", base, recipe, student, script.ALPHAS, development)
        )
        return training.merge_student(base, recipe, student, best.alpha)

    with use_empty_cache():
        seconds, tuned = time_call(train)
    return seconds, score(tuned)[1]


BENCHMARKS = {
    "whisper-quality": (time_stock_whisper, time_hometune_whisper),
    "parakeet-quality": (time_stock_parakeet, time_hometune_parakeet),
}
