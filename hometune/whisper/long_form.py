"""Long-form decoding with timestamps and Whisper's own safeguards."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hometune import retries
from hometune.common import SAMPLE_RATE
from hometune.transcription import Segment

# A repetitive or improbable output is sampled again at a higher temperature.
FALLBACK_OPTIONS = {
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 2.0,
    "logprob_threshold": -1.0,
}


def generate_segments(
    model: Any, processor: Any, waveforms: Sequence[np.ndarray], **options: Any
) -> list[list[Segment]]:
    """Decode each waveform with the library's sequential long-form algorithm, as an app would."""
    is_long = max(map(len, waveforms)) > 30 * SAMPLE_RATE
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = processor(
        list(waveforms), sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **padding
    )
    output = model.generate(**inputs.to(model.device), return_timestamps=True, return_segments=True, **options)
    return [
        [
            Segment(
                float(each["start"]),
                float(each["end"]),
                processor.decode(each["tokens"], skip_special_tokens=True).strip(),
            )
            for each in segments
        ]
        for segments in output["segments"]
    ]


def trim_leading_silence(segment: Segment, is_voiced: np.ndarray) -> Segment:
    """Whisper starts a segment where the previous one ended, or at zero, also if a pause comes first."""
    silent_count = int(frames.argmax()) if (frames := retries.select_frames(is_voiced, segment)).any() else 0
    return segment._replace(start=segment.start + max(0, silent_count - 5) / retries.FRAMES_PER_SECOND)


def decode_chunks(model: Any, processor: Any, waveforms: Sequence[np.ndarray]) -> list[list[Segment]]:
    """Return the segments of each waveform of up to 30 s: greedy, and in a retry with temperature fallback."""
    torch.manual_seed(0)
    decode = functools.partial(generate_segments, model, processor)
    outputs = retries.decode_with_retries(decode, functools.partial(decode, **FALLBACK_OPTIONS), waveforms)
    return [
        [trim_leading_silence(segment, is_voiced) for segment in segments]
        for segments, is_voiced in zip(outputs, map(retries.detect_voiced_frames, waveforms), strict=True)
    ]
