"""What fine-tuning on short clips tends to break in Whisper: silence, timestamps and long-form decoding."""

import functools
import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hometune import cache, common
from hometune.common import SAMPLE_RATE, Clip, Estimate, Table, format_estimate
from hometune.evaluation.gates import Gate, Requirement
from hometune.evaluation.results import EvaluationResults, EvaluationSet, Role
from hometune.whisper import long_form
from hometune.whisper.encoder import Precision, script
from hometune.whisper.model import Whisper

NON_SPEECH_WINDOWS = [script.Window(()), *(script.Window((), augmentation="mild", seed=seed) for seed in range(1, 6))]
MIN_WORD_FRACTION = 0.75  # of a long recording. With fewer words in the output, the model skipped a passage.
TIMESTAMP_TOLERANCE_SECONDS = 0.5
BATCH_SIZE = 6


class CheckResults(NamedTuple):
    hallucinated_word_count: int  # on NON_SPEECH_WINDOWS
    timestamp_hits: list[int]  # 1 for each pause between sentences that has a timestamp
    error_counts: list[int]  # per long recording
    word_counts: list[int]
    skip_count: int


def build_long_recordings(clips: Sequence[Clip], count: int, min_seconds: float = 50) -> list[Any]:
    """Join `clips` with pauses into at most `count` recordings that exceed Whisper's window."""
    remaining, recordings = random.Random(0).sample(list(clips), len(clips)), list[Any]()
    while remaining and len(recordings) < count:
        members, starts, end = [], [], 0.0
        while remaining and end < min_seconds:
            members.append(remaining.pop())
            starts.append(round(end + 0.6, 2))
            end = starts[-1] + members[-1].seconds
        recordings.append(script.Window(tuple(members), tuple(starts)))
    return recordings


def find_pauses(recording: Any) -> list[tuple[float, float]]:
    import librosa

    spans = [
        start + librosa.effects.trim(clip.load(), top_db=20, frame_length=640, hop_length=320)[1] / SAMPLE_RATE
        for clip, start in zip(recording.clips, recording.starts, strict=True)
    ]
    return [(first[1], second[0]) for first, second in itertools.pairwise(spans)]


def select_source(results: EvaluationResults) -> EvaluationSet:
    """Return the set that the long recordings are joined from."""
    return next((each for each in results.sets if each.role is Role.REGRESSION), results.target)


def run_checks(whisper: Whisper, source: EvaluationSet, quick: bool) -> CheckResults:
    recordings = build_long_recordings(source.clips, 1 if quick else 12)
    hallucinations = whisper.decode_encoder_output(whisper.get_encode(Precision.EXACT)(NON_SPEECH_WINDOWS))
    outputs, hits, error_counts, word_counts, skip_count = [], [], [], [], 0
    for batch in itertools.batched(recordings, BATCH_SIZE, strict=False):
        key = common.compute_hash("segments", whisper.key, whisper.language, [recording.key for recording in batch])
        waveforms = [recording.render() for recording in batch]
        outputs += cache.fetch_json(
            key, functools.partial(long_form.generate_segments, whisper.model, whisper.processor, waveforms)
        )
    for recording, segments in zip(recordings, outputs, strict=True):
        times = np.array([time for start, end, *_ in segments for time in (start, end)])
        for start, end in find_pauses(recording):
            hits.append(
                int(any((start - TIMESTAMP_TOLERANCE_SECONDS <= times) & (times <= end + TIMESTAMP_TOLERANCE_SECONDS)))
            )
        reference, hypothesis = " ".join(clip.text for clip in recording.clips), " ".join(each[2] for each in segments)
        error_count, word_count = common.word_errors(reference, hypothesis, whisper.language)
        error_counts.append(error_count)
        word_counts.append(word_count)
        skip_count += int(len(common.split_words(hypothesis)) < MIN_WORD_FRACTION * word_count)
    return CheckResults(len(common.split_words(" ".join(hallucinations))), hits, error_counts, word_counts, skip_count)


def measure_wer_change(tuned: CheckResults, base: CheckResults) -> Estimate:
    return common.estimate_change(tuned.error_counts, base.error_counts, base.word_counts)


def build_gates(tuned: CheckResults, base: CheckResults) -> list[Gate]:
    timestamps = common.estimate_change(tuned.timestamp_hits, base.timestamp_hits, [1] * len(base.timestamp_hits))
    make_gate = functools.partial(Gate, requirement=Requirement.NONE, is_change=True)
    # Counts have no interval. One skip loses half a minute of speech, yet is not significant in the WER.
    words, skips = tuned.hallucinated_word_count - base.hallucinated_word_count, tuned.skip_count - base.skip_count
    return [
        make_gate("Change in words written on silence", Estimate(words, words, words), len(NON_SPEECH_WINDOWS)),
        make_gate("Change in pauses with a timestamp", timestamps, is_minimum=True),
        make_gate("Change in long recordings with a skipped passage", Estimate(skips, skips, skips)),
        make_gate("Change in long-form WER", measure_wer_change(tuned, base)),
    ]


def build_table(rows: Mapping[str, CheckResults], source: str) -> Table:
    base, cells = next(iter(rows.values())), []
    for row, checks in rows.items():
        rates = [
            common.estimate_rate(checks.timestamp_hits),
            common.estimate_rate(checks.error_counts, checks.word_counts),
        ]
        change = "" if checks is base else format_estimate(measure_wer_change(checks, base), is_change=True)
        cells.append(
            [row, str(checks.hallucinated_word_count), *map(format_estimate, rates), change, str(checks.skip_count)]
        )
    columns = ["model", "words on silence", "pauses with a timestamp", "long-form WER", "WER change", "skips"]
    note = (
        f"Silence is {len(NON_SPEECH_WINDOWS)} clips without speech. Long-form audio is '{source}', joined into "
        f"{len(base.word_counts)} recordings of about a minute. "
        f"A skip is one with under {MIN_WORD_FRACTION:.0%} of its words."
    )
    return Table("Silence, timestamps and long-form audio", columns, cells, [note])
