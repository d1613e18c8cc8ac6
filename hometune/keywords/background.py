"""Read --background: untranscribed speech, TV or music that does not contain the keywords."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hometune import common, files
from hometune.common import SAMPLE_RATE, InputError
from hometune.data import audio, decoding, paths

MAX_SECONDS = 2 * 3600  # A random sample of this length represents more audio.
CHUNK_SECONDS = 20.0


def list_background_files(sources: Sequence[Path]) -> dict[Path, str]:
    """Return each audio file with its checksum."""
    audio_paths = []
    for source in sources:
        matches = list(filter(paths.is_audio, paths.list_files(source))) if source.is_dir() else [source]
        if not matches or not source.exists():
            raise InputError(f"--background {source}: no audio files found.")
        audio_paths += matches
    return {path: files.compute_sha256(path) for path in audio_paths}


def sample_chunks(audio_paths: Sequence[Path], seed: int, skip_bad: bool) -> list[np.ndarray]:
    """Return a reservoir sample of audible chunks, as float16, in random order."""
    rng, chunks, seen_count, capacity = (
        random.Random(seed),
        list[np.ndarray](),
        0,
        int(MAX_SECONDS / CHUNK_SECONDS * 1.5),
    )
    for path in audio_paths:
        try:
            for _, chunk in audio.cut_at_pauses(decoding.stream_audio(path), CHUNK_SECONDS):
                if not decoding.is_silent(chunk) and len(chunk) > SAMPLE_RATE:
                    index, seen_count = (
                        seen_count if seen_count < capacity else rng.randint(0, seen_count),
                        seen_count + 1,
                    )
                    chunks[index : index + 1] = [chunk.astype(np.float16)] if index < capacity else []
        except decoding.DecodingError as error:
            if not skip_bad:
                raise
            common.log(f"Skipped {error}")
    if audio_paths and not chunks:
        raise InputError("--background holds no audible recording of over a second.")
    return rng.sample(chunks, len(chunks))


def cut_windows(chunks: Sequence[np.ndarray], window_samples: int) -> list[np.ndarray]:
    """Return windows that overlap by half."""
    padded = (np.pad(chunk, (0, max(0, window_samples - len(chunk)))) for chunk in chunks)
    return [
        w
        for chunk in padded
        for w in np.lib.stride_tricks.sliding_window_view(chunk, window_samples)[:: window_samples // 2]
    ]
