"""Fine-tuning the whole decoder of whisper-tiny.en, with batches of 16 and a frozen encoder."""

import functools

import torch
from timing import preload_clips, step_optimizer, time_call, time_mean_step, use_empty_cache

import hometune
from hometune import common
from hometune.data import name_dataset, synthesis
from hometune.data.names import Name
from hometune.whisper import command, model
from hometune.whisper.encoder import script

CLIP_COUNT = 576


def load_base(device):
    return model.load_model(model.load_processor(script.MODEL), device)


def collate_clips(processor, clips):
    mel = processor([clip.load() for clip in clips], sampling_rate=16000, return_tensors="pt").input_features
    text = processor.tokenizer([" " + clip.text for clip in clips], padding=True, return_tensors="pt")
    return {"input_features": mel, "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)[:, 1:]}


def synthesize_name_clips(count):
    names, voices = list(map(Name, script.NAMES)) * 96, name_dataset.select_voices("en", False).train
    return preload_clips(
        synthesis.synthesize_clips(name_dataset.fill_templates(names, "name", "train", voices, "en", 0)[:count])
    )


def time_step(trial, is_accelerated=False, caches_encoder=False):
    """The mel features are computed before the clock starts, as `Dataset.map` would."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    whisper = WhisperForConditionalGeneration.from_pretrained(script.MODEL).to(trial.device).train()
    whisper.freeze_encoder()
    optimizer = torch.optim.AdamW(
        common.get_trainable_parameters(whisper).values(), script.FULL_LEARNING_RATE, fused=True
    )
    batch = collate_clips(WhisperProcessor.from_pretrained(script.MODEL), synthesize_name_clips(script.FULL_BATCH_SIZE))
    if is_accelerated:
        hometune.accelerate(whisper)
    if caches_encoder:
        with common.autocast(trial.device):
            encoder_output = whisper.model.encoder(batch.pop("input_features").to(trial.device))

    def run_step(_):
        inputs = {name: value.to(trial.device) for name, value in batch.items()}
        with common.autocast(trial.device):
            loss = whisper(**inputs, encoder_outputs=encoder_output if caches_encoder else None).loss
        step_optimizer(loss, optimizer)

    return time_mean_step(run_step, 3), "per step" + (", with the encoder's output cached" if caches_encoder else "")


def time_stock_training(trial):
    return command.FULL_STEP_COUNT * time_step(trial)[0], f"{command.FULL_STEP_COUNT} steps, extrapolated"


def time_hometune_training(trial):
    base, clips = load_base(trial.device), synthesize_name_clips(CLIP_COUNT)
    with use_empty_cache():
        seconds, _ = time_call(lambda: command.train_full_decoder(base, clips, common.Settings(seed=trial.seed)))
    return seconds, f"{command.FULL_STEP_COUNT} steps on {len(clips)} clips, including features and caching"


BENCHMARKS = {
    "whisper-accelerate": tuple(
        functools.partial(time_step, is_accelerated=flag, caches_encoder=True) for flag in (False, True)
    ),
    "whisper-step": (time_step, functools.partial(time_step, is_accelerated=True, caches_encoder=True)),
    "whisper-train": (time_stock_training, time_hometune_training),
}
