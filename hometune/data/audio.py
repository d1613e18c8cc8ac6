"""Operations on waveforms: join, encode, cache and cut."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile

from hometune import cache, common
from hometune.common import SAMPLE_RATE, Clip
from hometune.data.decoding import FRAME_SAMPLES, compute_frame_rms, stream_audio

Span = tuple[float, float | None]  # start and end in seconds; None is the end of the file


def concatenate(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def load_audio(path: Path) -> np.ndarray:
    return concatenate(stream_audio(path))


def make_silence(seconds: float) -> np.ndarray:
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def hash_waveform(waveform: np.ndarray) -> str:
    return common.compute_hash(waveform.tobytes())


def make_clip(waveform: np.ndarray, text: str = "", language: str = "en") -> Clip:
    key = hash_waveform(waveform)
    return Clip(text, "", key, "", len(waveform) / SAMPLE_RATE, key, "", waveform.copy, language=language)


def encode_wav(waveform: np.ndarray, subtype: str = "PCM_16") -> bytes:
    file = io.BytesIO()
    soundfile.write(file, waveform, SAMPLE_RATE, format="WAV", subtype=subtype)
    return file.getvalue()


def fetch_waveform(key: str, compute: Callable[[], np.ndarray], subtype: str = "PCM_16") -> np.ndarray:
    data = cache.fetch_bytes(key, lambda: encode_wav(compute(), subtype))
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def cut_spans(path: Path, spans: Sequence[Span], max_seconds: float) -> Iterator[tuple[Span, np.ndarray]]:
    """Yield each span's waveform, in one pass over the file. A span is cut off one second past `max_seconds`."""
    blocks, buffer, buffer_start = stream_audio(path), make_silence(0), 0
    for span in sorted(set(spans), key=lambda span: span[0]):
        start = round(span[0] * SAMPLE_RATE)
        end = round(min(span[1] or math.inf, span[0] + max_seconds + 1) * SAMPLE_RATE)
        parts, buffer_end = [buffer], buffer_start + len(buffer)
        while buffer_end < end and (block := next(blocks, None)) is not None:
            if buffer_end <= start:
                parts, buffer_start = [], buffer_end
            parts.append(block)
            buffer_end += len(block)
        buffer = concatenate(parts)
        skip_count = min(start - buffer_start, len(buffer))
        buffer, buffer_start = buffer[skip_count:], buffer_start + skip_count
        yield span, buffer[: end - start]


def cut_at_pauses(blocks: Iterable[np.ndarray], max_seconds: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (start in seconds, waveform) of chunks that each end at the quietest 0.3 s of their second half."""
    max_length, start, buffer = round(max_seconds * SAMPLE_RATE), 0, make_silence(0)
    for block in blocks:
        buffer = concatenate([buffer, block])
        while len(buffer) > max_length:
            levels = np.convolve(compute_frame_rms(buffer[max_length // 2 : max_length]), np.ones(15), mode="valid")
            length = max_length // 2 + (int(levels.argmin()) + 7) * FRAME_SAMPLES
            yield start / SAMPLE_RATE, buffer[:length]
            start, buffer = start + length, buffer[length:]
    if len(buffer):
        yield start / SAMPLE_RATE, buffer
