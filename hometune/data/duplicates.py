"""Find clips that are not independent evidence: copies of a recording, also re-encoded, and overlapping spans."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.fft

from hometune import common
from hometune.common import SAMPLE_RATE, Clip

MIN_SIMILARITY = 0.7  # of two fingerprints, from which the waveforms are compared
MIN_CORRELATION = 0.8  # of two waveforms. Separate takes of one text by one speaker stay well below it.
MAX_OVERLAP_SECONDS = 0.25


def compute_fingerprint(waveform: np.ndarray) -> np.ndarray:
    """Return a unit vector of 32 times x 24 bands of log energy, invariant to gain, equalization and padding."""
    trimmed = common.trim_silence(waveform, 25)
    padded = np.pad(trimmed, (0, max(0, 512 + 32 * 160 - len(trimmed))))
    frames = np.lib.stride_tricks.sliding_window_view(padded[: 60 * SAMPLE_RATE], 512)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(512).astype(np.float32))[:, 8:104]) ** 2  # 250 Hz to 3,250 Hz
    pooled = np.add.reduceat(power.reshape(len(frames), 24, 4).sum(2), np.arange(32) * len(frames) // 32)
    levels = np.log(pooled + 1e-4 * pooled.max() + 1e-12)
    residual = (levels - levels.mean(0) - levels.mean(1, keepdims=True) + levels.mean()).ravel()
    return (residual / (np.sqrt(np.square(residual).sum()) + 1e-6)).astype(np.float16)


def correlate_clips(first: Clip, second: Clip) -> float:
    """Return the peak of the normalized cross-correlation, after a pre-emphasis that removes hum."""
    signals = [np.diff(clip.load()[: 60 * SAMPLE_RATE]) for clip in (first, second)]
    size = scipy.fft.next_fast_len(sum(map(len, signals)), real=True)
    spectra = [scipy.fft.rfft(signal / np.sqrt(np.square(signal).sum() + 1e-12), size) for signal in signals]
    return 2 * float(np.abs(scipy.fft.irfft(spectra[0] * spectra[1].conj(), 2 * size)).max())  # half-sample lags


def find_copies(clips: Sequence[Clip]) -> Iterator[tuple[int, int]]:
    """Yield (index, earlier index) for equal samples, and for equal words with highly correlated waveforms."""
    first_index, groups, candidates = dict[str, int](), defaultdict(list), []
    for index, clip in enumerate(clips):
        if first_index.setdefault(clip.key, index) != index:
            yield index, first_index[clip.key]
        else:
            groups[tuple(common.split_words(clip.text))].append(index)
    for indices in groups.values():
        fingerprints = np.array([clips[index].source["fingerprint"] for index in indices], np.float32)
        for start in range(1, len(indices), 512):
            similarities = np.tril(fingerprints[start : start + 512] @ fingerprints[: start + 512].T, start - 1)
            rows = np.flatnonzero(similarities.max(1) >= (MIN_SIMILARITY if len(indices) > 4 else 0))
            candidates += [(indices[start + row], indices[similarities[row].argmax()]) for row in rows]
    correlations = common.map_in_threads(lambda pair: correlate_clips(clips[pair[0]], clips[pair[1]]), candidates)
    yield from (pair for pair, value in zip(candidates, correlations, strict=True) if value >= MIN_CORRELATION)


def find_overlaps(clips: Sequence[Clip]) -> Iterator[tuple[int, int, float]]:
    """Yield (index, earlier index, seconds) for spans of one file, or of its copies, that overlap."""
    spans = defaultdict(list)
    for index, clip in enumerate(clips):
        start = clip.source["span"][0]
        spans[clip.source["file_hash"]].append((start, start + clip.seconds, index))
    for file_spans in spans.values():
        active: list[tuple[float, int]] = []
        for start, end, index in sorted(file_spans):
            active = [(other_end, other) for other_end, other in active if other_end > start + MAX_OVERLAP_SECONDS]
            for other_end, other in active:
                yield max(index, other), min(index, other), min(end, other_end) - start
            active.append((end, index))


def remove_duplicates(sets: Sequence[list[Clip]], problems: list[str]) -> tuple[list[list[Clip]], int]:
    """Return the sets without dependent clips, and the number of plain repeats among those.

    An earlier set keeps its clip. A repeat inside one set is dropped silently; all other cases go to `problems`.
    """
    clips = [clip for members in sets for clip in members]
    set_indices = [set_index for set_index, members in enumerate(sets) for _ in members]
    reasons: dict[int, str] = {}
    for index, original_index in find_copies(clips):
        clip, original = clips[index], clips[original_index]
        if set_indices[index] != set_indices[original_index]:
            reasons[index] = f"the same audio as {original.origin}. One recording cannot be evidence in two sets"
        elif (clip.speaker, common.split_words(clip.text)) != (original.speaker, common.split_words(original.text)):
            reasons[index] = f"the same audio as {original.origin}, under another speaker or text"
        else:
            reasons[index] = ""
        if not clip.text:  # Digital silence is equal everywhere.
            reasons[index] = ""
    distinct = [index for index in range(len(clips)) if index not in reasons]
    for first, second, seconds in find_overlaps([clips[index] for index in distinct]):
        index, other = distinct[first], distinct[second]
        is_same_set = set_indices[index] == set_indices[other]
        if not is_same_set or seconds > min(clips[index].seconds, clips[other].seconds) / 2:
            reasons.setdefault(index, f"overlaps {clips[other].origin} by {seconds:.1f} s of the same audio")
    problems += [f"{clips[index].origin}: {reason}" for index, reason in sorted(reasons.items()) if reason]
    kept: list[list[Clip]] = [[] for _ in sets]
    for index, clip in enumerate(clips):
        if index not in reasons:
            kept[set_indices[index]].append(clip)
    return kept, list(reasons.values()).count("")
