"""Decode again wherever a transcript and its audio disagree in length.

Greedy decoding sometimes ends early, skips a sentence, or loops. Such a span is decoded again in shorter parts, and
the result is kept if its length fits the audio better.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from hometune import common
from hometune.common import SAMPLE_RATE
from hometune.data import audio
from hometune.data.decoding import FRAME_SAMPLES, compute_frame_rms, is_silent
from hometune.transcription import DecodeChunks, Segment

FRAMES_PER_SECOND = SAMPLE_RATE // FRAME_SAMPLES
CHARACTERS_PER_VOICED_SECOND = 18
MIN_MISSING_SECONDS = 0.8
MAX_RETRY_DEPTH = 2


def detect_voiced_frames(waveform: np.ndarray) -> np.ndarray:
    """An energy detector: frames 10 dB above the noise floor and within 30 dB of the loud ones."""
    levels = 20 * np.log10(compute_frame_rms(np.pad(waveform, (0, FRAME_SAMPLES), "edge")) + 1e-6)
    return levels > max(np.percentile(levels, 10) + 10, np.percentile(levels, 95) - 30)


def estimate_speech_seconds(segments: Sequence[Segment]) -> float:
    text = " ".join(common.split_words(" ".join(segment.text for segment in segments)))
    return (len(text) + 2 * len(re.findall("[\u3400-\u9fff\uac00-\ud7a3]", text))) / CHARACTERS_PER_VOICED_SECOND


def select_frames(frames: np.ndarray, span: Segment) -> np.ndarray:
    return frames[round(span.start * FRAMES_PER_SECOND) : round(span.end * FRAMES_PER_SECOND)]


def find_implausible_spans(waveform: np.ndarray, segments: Sequence[Segment]) -> Iterator[tuple[Segment, float]]:
    """Yield each segment, and each gap as an empty one, whose text is too short or long for its voiced seconds."""
    is_voiced, edges = detect_voiced_frames(waveform), [0.0, *(t for each in segments for t in (each.start, each.end))]
    gaps = map(Segment, edges[::2], [*edges[1::2], len(waveform) / SAMPLE_RATE], [""] * len(edges))
    for span in [*segments, *gaps]:
        seconds = select_frames(is_voiced, span).sum() / FRAMES_PER_SECOND
        duration = max(0, min(span.end, len(waveform) / SAMPLE_RATE) - span.start)
        minimum, maximum = min(0.7 * seconds, seconds - MIN_MISSING_SECONDS), 1.4 * duration + 1
        if not minimum <= estimate_speech_seconds([span]) <= maximum:
            yield span, seconds


def decode_span(decode: DecodeChunks, waveform: np.ndarray, span: Segment, depth: int) -> list[Segment]:
    """Decode a span in at least two parts, unless it is short."""
    excerpt = waveform[round(span.start * SAMPLE_RATE) : round(span.end * SAMPLE_RATE)]
    chunks = audio.cut_at_pauses([excerpt], max(4, 0.7 * len(excerpt) / SAMPLE_RATE))
    parts = {start: part for start, part in chunks if not is_silent(part)}
    outputs = decode_with_retries(decode, decode, list(parts.values()), depth) if parts else []
    return [each.shift(span.start + start) for start, output in zip(parts, outputs, strict=True) for each in output]


def decode_with_retries(
    decode: DecodeChunks, decode_again: DecodeChunks, waveforms: Sequence[np.ndarray], depth: int = 0
) -> list[list[Segment]]:
    """Return the segments of each waveform from `decode`, with the implausible spans from `decode_again`."""
    outputs = list(decode(waveforms))
    for waveform, segments in zip(waveforms, outputs, strict=True):
        for span, seconds in list(find_implausible_spans(waveform, segments)) if depth < MAX_RETRY_DEPTH else []:
            retry = decode_span(decode_again, waveform, span, depth + 1)
            old_seconds, new_seconds = estimate_speech_seconds([span]), estimate_speech_seconds(retry)
            is_hallucination = old_seconds < new_seconds < 0.4 * seconds  # On music and noise, the text is short.
            if abs(new_seconds - seconds) < abs(old_seconds - seconds) - 0.5 and not is_hallucination:
                segments[:] = sorted([each for each in segments if each is not span] + retry)
    return outputs
