"""Transcribe an audio file of any length in bounded memory, as a stream of timed segments."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hometune import common
from hometune.common import SAMPLE_RATE, InputError
from hometune.data import audio, decoding

CHUNK_SECONDS = 30.0
BATCH_SIZE = 8  # chunks decoded together
MAX_CUE_CHARACTERS, MAX_CUE_PAUSE_SECONDS, MIN_CUE_SECONDS = 84, 0.8, 0.05


class Segment(NamedTuple):
    start: float  # seconds
    end: float
    text: str
    words: tuple[Segment, ...] = ()

    def shift(self, seconds: float) -> Segment:
        return Segment(self.start + seconds, self.end + seconds, self.text, tuple(w.shift(seconds) for w in self.words))


DecodeChunks = Callable[[Sequence[np.ndarray]], Iterable[list[Segment]]]  # the segments of each waveform


def group_words(words: Sequence[Segment]) -> list[Segment]:
    """Join words into segments that end at a sentence end, at a pause, or at two subtitle lines."""
    groups: list[list[Segment]] = []
    for previous, word in itertools.pairwise([None, *words]):
        assert word
        is_full = bool(groups) and sum(len(each.text) + 1 for each in groups[-1]) + len(word.text) > MAX_CUE_CHARACTERS
        if not previous or is_full or previous.text[-1] in ".?!" or word.start - previous.end > MAX_CUE_PAUSE_SECONDS:
            groups.append([])
        groups[-1].append(word)
    return [Segment(group[0].start, group[-1].end, " ".join(w.text for w in group), tuple(group)) for group in groups]


def transcribe_track(path: Path, track: int, decode: DecodeChunks) -> Iterator[Segment]:
    """Cut the track at pauses. Silent chunks are skipped, because a model would hallucinate on them."""
    chunks = audio.cut_at_pauses(decoding.stream_track(path, track), CHUNK_SECONDS)
    for batch in itertools.batched((c for c in chunks if not decoding.is_silent(c[1])), BATCH_SIZE, strict=False):
        for (start, waveform), segments in zip(batch, decode([waveform for _, waveform in batch]), strict=True):
            for segment in segments:
                limit = len(waveform) / SAMPLE_RATE
                yield segment._replace(start=min(segment.start, limit), end=min(segment.end, limit)).shift(start)


def transcribe_file(path: Path, decode: DecodeChunks) -> Iterator[Segment]:
    """Yield the segments of all audible tracks in order. None overlaps the next."""
    tracks, previous_end = decoding.list_audible_tracks(path), 0.0
    for segment in heapq.merge(*(transcribe_track(path, track, decode) for track in tracks)):
        if common.split_words(segment.text):
            start = max(segment.start, previous_end)
            previous_end = max(segment.end, start + MIN_CUE_SECONDS)
            yield segment._replace(start=start, end=previous_end)
    if not previous_end and not all(map(decoding.is_silent, decoding.stream_track(path, tracks[0]))):
        raise InputError(f"{path} is audible, but the model recognized no words in it.")
    if not previous_end:
        common.log(f"{path} is silent.")
