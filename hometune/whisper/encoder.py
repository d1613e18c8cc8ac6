"""Whisper's frozen encoder behind the disk cache, exact or with subsampled padding."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hometune import common, recipes

script = recipes.load_script(recipes.WHISPER)
FRAME_COUNT, SAMPLES_PER_FRAME = 1500, 320
PADDING_STRIDE = 10


class Precision(enum.Enum):
    EXACT = enum.auto()  # float32, as in an app. Test sets always use this.
    MIXED = enum.auto()  # the device's compute dtype, cached in float16
    SUBSAMPLED = enum.auto()  # mixed, and with most padding frames dropped


def count_speech_frames(window: Any) -> int:
    """Return the frames that are never subsampled: the audio and at least 0.5 s more, in whole seconds."""
    return min(FRAME_COUNT, common.round_up(round((window.seconds + 0.5) / script.SECONDS_PER_TIMESTAMP), 50))


@functools.cache
def select_frames(speech_frame_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the kept frames, and the log of the number of frames that each represents."""
    padding = torch.arange(speech_frame_count, FRAME_COUNT, PADDING_STRIDE) + PADDING_STRIDE // 2
    indices = torch.cat([torch.arange(speech_frame_count), padding])
    return indices, torch.where(indices < speech_frame_count, 1.0, PADDING_STRIDE).log()


def encode_with_subsampled_padding(encoder: Any, mel: Tensor, speech_frame_count: int) -> Tensor:
    """Approximate the encoder's output for a short clip at a fifth of the cost.

    Padding frames differ only in position, so a few can represent the rest if an attention bias weights them.
    `mel` is [batch, mel_bins, 2 * speech_frame_count + 8], and its last 8 frames are padding.
    """
    indices, log_counts = (tensor.to(mel.device) for tensor in select_frames(speech_frame_count))
    frames = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT
    states = frames[:, indices.clamp(max=speech_frame_count + 1)] + encoder.embed_positions.weight[indices]
    for layer in encoder.layers:
        states = layer(states, log_counts[None, None, None].to(frames.dtype))
    return encoder.layer_norm(states)


@torch.no_grad()
def encode_window(model: Any, processor: Any, window: Any, precision: Precision) -> Tensor:
    """Return [1, frames, hidden_size]."""
    encoder, frame_count = model.model.encoder, count_speech_frames(window)
    with common.autocast(model.device, enabled=precision is not Precision.EXACT):
        if precision is Precision.SUBSAMPLED and frame_count < FRAME_COUNT:
            mel = script.compute_mel(processor, [window.render()], max_length=(frame_count + 4) * SAMPLES_PER_FRAME)
            return encode_with_subsampled_padding(encoder, mel.to(model.device), frame_count).half()
        output = encoder(script.compute_mel(processor, [window.render()]).to(model.device)).last_hidden_state
    return output if precision is Precision.EXACT else output.half()


def encode_audio(
    model: Any, processor: Any, cache: common.TensorCache, precision: Precision, windows: Sequence[Any]
) -> dict[str, Tensor]:
    """The script's `Encode`, for an accelerated model: it also returns `encoder_attention_bias`."""
    dtype = torch.float32 if precision is Precision.EXACT else common.get_compute_dtype(model.device)
    outputs, biases = [], []
    for window in windows:
        key = common.compute_hash(window.key, precision.name)
        outputs += cache.fetch([key], functools.partial(encode_window, model, processor, window, precision))
        biases.append(
            select_frames(count_speech_frames(window) if precision is Precision.SUBSAMPLED else FRAME_COUNT)[1]
        )
    return {
        "encoder_hidden_states": pad_sequence(outputs, batch_first=True).to(model.device, dtype),
        "encoder_attention_bias": pad_sequence(biases, True, -1e4)[:, None].to(model.device, dtype),
    }
