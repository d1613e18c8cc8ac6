"""The TDT loss, and three epochs of LoRA on all encoder layers of parakeet-tdt-0.6b-v3."""

import functools
import itertools
import random

import torch
from timing import measure_peak_gigabytes, preload_clips, step_optimizer, time_call, time_mean_step, use_empty_cache

from hometune import common
from hometune.data.splits import Recordings
from hometune.parakeet import dataset, model, training
from hometune.parakeet.model import script
from hometune.parakeet.tdt_loss import compute_tdt_loss

CLIP_COUNT, FRAME_COUNT, TOKEN_COUNT, JOINT_SIZE, BLANK, DURATIONS = 4, 190, 60, 640, 8192, [0, 1, 2, 3, 4]
STOCK_BATCH_SIZE = 8  # about as much audio as one of hometune's steps


def load_base(device):
    return model.load_model(model.load_processor(script.MODEL), device)


def time_loss(trial, is_fused):
    """There is no padding to skip, and the weights are random, so the posterior is spread widely."""
    from transformers.loss.loss_tdt import tdt_loss as stock_tdt_loss

    torch.manual_seed(trial.seed)
    with trial.device:
        encoded, predicted = (
            torch.randn(CLIP_COUNT, n, JOINT_SIZE, requires_grad=True) for n in (FRAME_COUNT, TOKEN_COUNT + 1)
        )
        head, labels = torch.nn.Linear(JOINT_SIZE, BLANK + 6), torch.randint(BLANK, (CLIP_COUNT, TOKEN_COUNT))
    lengths, initial_gigabytes = ([FRAME_COUNT] * CLIP_COUNT, [TOKEN_COUNT] * CLIP_COUNT), measure_peak_gigabytes()

    def run_step(_):
        with common.autocast(trial.device):
            if is_fused:
                loss = compute_tdt_loss(encoded, predicted, head, labels, *lengths, BLANK, DURATIONS).sum()
            else:
                logits = head((encoded[:, :, None] + predicted[:, None]).relu()).tensor_split([BLANK + 1], -1)
                loss = stock_tdt_loss(
                    *logits, labels, *torch.tensor(lengths, device=trial.device), BLANK, DURATIONS, reduction="sum"
                )
        loss.backward()

    seconds, gigabytes = time_mean_step(run_step, 1), measure_peak_gigabytes() - initial_gigabytes
    return (
        seconds,
        f"{CLIP_COUNT} clips of {FRAME_COUNT} frames and {TOKEN_COUNT} tokens; the loss takes {gigabytes:.2f} GB",
    )


def synthesize_dictation():
    """Every third training clip of the built-in experiment."""
    return preload_clips(dataset.build_dictation("ru", dataset.select_voices("ru"), Recordings(), False, 0).train[::3])


def create_peft_model(device, rank):
    """In eval mode, without the dropout and LayerDrop that raise the loss."""
    import peft
    from transformers import ParakeetForTDT

    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=rf"encoder\.layers\.\d+\.{script.LORA_PATTERN}")
    return peft.get_peft_model(ParakeetForTDT.from_pretrained(script.MODEL), config).to(device).eval()


def time_stock_training(trial):
    clips, processor = (
        sorted(synthesize_dictation(), key=lambda clip: clip.seconds),
        model.load_processor(script.MODEL).processor,
    )
    batches, student = (
        list(itertools.batched(clips, STOCK_BATCH_SIZE, strict=False)),
        create_peft_model(trial.device, script.ALL_LAYERS.rank),
    )
    optimizer = torch.optim.AdamW(common.get_trainable_parameters(student).values(), 1e-3, fused=True)
    random.Random(trial.seed).shuffle(batches)

    def run_step(batch):
        inputs = processor([clip.load() for clip in batch], [clip.text for clip in batch], sampling_rate=16000)
        with common.autocast(trial.device):
            loss = student(**inputs.to(trial.device)).loss
        step_optimizer(loss, optimizer)

    run_step(batches[0])
    seconds, _ = time_call(lambda: list(map(run_step, batches)))
    return (
        script.EPOCH_COUNT * seconds,
        f"PEFT, {script.EPOCH_COUNT} epochs of {len(batches)} steps, extrapolated from one",
    )


def time_hometune_training(trial):
    clips, base, settings = synthesize_dictation(), load_base(trial.device), common.Settings(seed=trial.seed)
    with use_empty_cache():
        seconds, _ = time_call(lambda: training.train_student("", base, clips, script.ALL_LAYERS, settings))
    return seconds, f"{sum(clip.seconds for clip in clips) / 60:.1f} minutes of audio, with augmentation"


BENCHMARKS = {
    "tdt-loss": tuple(functools.partial(time_loss, is_fused=flag) for flag in (False, True)),
    "parakeet-train": (time_stock_training, time_hometune_training),
}
