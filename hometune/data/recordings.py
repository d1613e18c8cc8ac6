"""Turn the rows of --data, --test-data and --keep-data into validated clips."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hometune import cache, common, files
from hometune.common import SAMPLE_RATE, Clip, InputError, Splits, Table
from hometune.config import AudioConfig
from hometune.data import audio, duplicates, layouts, splits
from hometune.data.audio import Span
from hometune.data.decoding import DecodingError, is_silent
from hometune.data.manifests import Row
from hometune.data.splits import Recordings, list_speakers, sample_evenly

MAX_FILE_BYTES = 4_000_000_000
MIN_SECONDS = 0.05
MAX_CHARACTERS_PER_SECOND = 35  # Fast speech has about 20.
QUICK_CLIP_COUNTS = (90, 30, 30)  # train, development, and each test set
NON_SPEECH_KINDS = ("noise", "silence")


@dataclass(frozen=True)
class Constraints:
    """What one model can be trained on."""

    max_seconds: float
    find_text_problem: Callable[[str], str | None] = lambda text: None
    names: Sequence[str] = ()  # Sentences that differ only in these are one phrase.
    keywords: bool = False  # Every split needs every keyword, so only speakers are held out.


def load_span(path: Path, key: str, spans: Sequence[Span], max_seconds: float) -> np.ndarray:
    """Return one span of a long take. Decoding the take is slow, so the first call caches all of its `spans`."""

    def cut_all_spans() -> np.ndarray:
        requested = None
        for _, waveform in audio.cut_spans(path, spans, max_seconds):
            cache.write_entry(span_key := audio.hash_waveform(waveform), audio.encode_wav(waveform, "FLOAT"))
            requested = waveform if span_key == key else requested
        if requested is None:
            raise InputError(f"{path} changed during the run.")
        return requested

    return audio.fetch_waveform(key, cut_all_spans, "FLOAT")


def find_audio_problem(row: Row, waveform: np.ndarray, max_seconds: float) -> str | None:
    seconds, has_words, (start, end) = (
        len(waveform) / SAMPLE_RATE,
        bool(common.split_words(row.text)),
        row.span or (0, 0),
    )
    if seconds > max_seconds:
        return f"longer than the limit of {max_seconds:g} s; cut it with start and end columns"
    if (end and seconds < end - start - 0.25) or (start and not seconds):
        return f"the recording ends before {end or start:g} s"
    if seconds < MIN_SECONDS or not np.isfinite(waveform).all():
        return "the recording is empty or damaged"
    if has_words and is_silent(waveform):
        return "there is text, but the recording is silent"
    if not has_words and not is_silent(waveform) and row.kind not in NON_SPEECH_KINDS:
        return "there is sound, but no text; if nobody speaks, give the row the kind 'noise'"
    if len(row.text) > 10 + MAX_CHARACTERS_PER_SECOND * seconds:
        return f"{len(row.text)} characters of text cannot be spoken in {seconds:.1f} s"
    return None


def validate_file(rows: Sequence[Row], language: str, max_seconds: float) -> dict[Row, Clip | str]:
    """Return the clip, or the problem, of each row of one audio file."""
    path, rows_by_span, results = rows[0].path, defaultdict(list), dict[Row, Clip | str]()
    for row in rows:
        rows_by_span[row.span or (0.0, None)].append(row)
    spans = list(rows_by_span)
    try:
        if os.path.isfile(path) and path.stat().st_size > MAX_FILE_BYTES:
            raise DecodingError(f"{path}: larger than the limit of {MAX_FILE_BYTES / 1e9:g} GB")
        file_hash = os.path.isfile(path) and files.compute_sha256(path)
        for span, waveform in audio.cut_spans(path, spans, max_seconds):
            key, source = audio.hash_waveform(waveform), {"file": str(path.resolve()), "span": span}
            for row in rows_by_span[span]:
                if problem := find_audio_problem(row, waveform, max_seconds):
                    results[row] = f"{path.name}: {problem}"
                    continue
                load = (
                    functools.partial(load_span, path, key, spans, max_seconds)
                    if row.span
                    else functools.partial(audio.load_audio, path)
                )
                details = source | {"file_hash": file_hash, "fingerprint": duplicates.compute_fingerprint(waveform)}
                seconds = len(waveform) / SAMPLE_RATE
                results[row] = Clip(
                    row.text, row.speaker, key, row.kind, seconds, key, row.origin, load, False, language, details
                )
    except OSError as error:
        results |= {row: str(error) for row in rows if row not in results}
    return results


def read_clips(
    paths: Sequence[Path], language: str, constraints: Constraints, problems: list[str], is_training: bool = True
) -> list[Clip]:
    """Return the usable clips under `paths`, and add a line to `problems` for each unusable row."""
    rows, rows_by_file = [], defaultdict(list)
    for path in paths:
        problem_count = len(problems)
        rows += (path_rows := layouts.read_rows(path, language, problems, constraints.keywords, is_training))
        if not path_rows and len(problems) == problem_count:
            raise InputError(f"{path}: no recordings found. See docs/recordings.md for the layouts.")
    for row in rows:
        rows_by_file[row.path].append(row)
    validate = functools.partial(validate_file, language=language, max_seconds=constraints.max_seconds)
    parts = common.map_in_threads(validate, list(rows_by_file.values()), desc="Reading recordings")
    results = {row: result for part in parts for row, result in part.items()}
    clips, has_speakers = [], any(row.speaker for row in rows)
    for row in rows:
        # Text that is only tested on need not be writable by the model.
        result, text_problem = results[row], constraints.find_text_problem(row.text) if is_training else None
        row_problems = [problem for problem in (result, text_problem) if isinstance(problem, str)]
        if has_speakers and not row.speaker and common.split_words(row.text):
            row_problems.append("no speaker, although other rows have one, so it could leak into the test")
        if row_problems:
            problems.append(f"{row.origin}: {'; '.join(row_problems)}")
        elif isinstance(result, Clip):
            clips.append(result)
    return clips


def name_regression_sets(paths: Sequence[Path]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = (path.parent if layouts.MANIFEST_NAME.fullmatch(path.name) else path).resolve().stem
        names.append(f"{name} {len(names) + 1}" if name in names else name)
    return names


def split_sets(sets: Sequence[list[Clip]], names: Sequence[str], constraints: Constraints, seed: int) -> Recordings:
    """`sets` are the test set, the regression sets and the training data. Whole templates are held out if possible."""

    def split_with(phrases: dict[str, str]) -> Recordings:
        test, *kept, data = ([replace(c, phrase=phrases.get(c.text) or c.key) for c in clips] for clips in sets)
        return splits.split_recordings(data, test, dict(zip(names, kept, strict=True)), seed)

    texts = set() if constraints.keywords else {clip.text for clips in sets for clip in clips}
    try:
        return split_with(splits.assign_phrases(texts, constraints.names))
    except InputError:
        recordings = split_with({text: " ".join(common.split_words(text)) for text in texts})
    note = "There are too few sentence templates to hold any out, so the scores hold for these templates only."
    return replace(recordings, notes=[*recordings.notes, note], shares_templates=True)


def read_recordings(config: AudioConfig, constraints: Constraints) -> Recordings:
    """Read and split all recordings. Report every problem at once, and stop unless `config.skip_bad`."""
    problems, fatal_problems, sets = list[str](), [], []
    sources = [config.test_data, *([path] for path in config.keep_data), config.data]  # An earlier one keeps a copy.
    for index, paths in enumerate(sources, 1):
        try:
            sets.append(
                read_clips(paths, config.language, constraints, problems, index == len(sources)) if paths else []
            )
        except InputError as error:
            fatal_problems.append(str(error))
    sets, repeat_count = duplicates.remove_duplicates(sets, problems)
    if fatal_problems or (problems and not config.skip_bad):
        advice = [] if fatal_problems else [f"{len(problems)} unusable rows. Fix them, or omit them with --skip-bad."]
        raise InputError("\n".join(["the recordings cannot be used as they are.", *fatal_problems, *problems, *advice]))
    for problem in problems:
        common.log(f"Skipped {problem}")
    for paths, clips in zip(sources, sets, strict=True):
        if paths and not clips:
            raise InputError(f"{', '.join(map(str, paths))}: no usable recordings are left.")
    recordings = split_sets(sets, name_regression_sets(config.keep_data), constraints, config.seed)
    regression_sets = recordings.regression_sets
    if config.quick:
        recordings.folds = [Splits(*map(sample_evenly, fold, QUICK_CLIP_COUNTS)) for fold in recordings.folds]
        recordings.regression_sets = {
            name: sample_evenly(clips, QUICK_CLIP_COUNTS[2]) for name, clips in regression_sets.items()
        }
    counts = {"unusable rows were skipped": len(problems), "repeated recordings count once": repeat_count}
    recordings.notes += [f"{count} {description}." for description, count in counts.items() if count]
    return recordings


def summarize_recordings(recordings: Recordings, lists_speakers: bool = False) -> list[Table]:
    """Return one table, or none if there are no recordings."""
    rows, notes = [], []
    for name, clips in recordings.get_sets().items():
        speakers, minutes = list_speakers(clips), sum(clip.seconds for clip in clips) / 60
        rows.append([name, str(len(speakers) or "not named"), str(len(clips)), f"{minutes:.1f}"])
        if lists_speakers and speakers:
            notes.append(f"Speakers in {name}: {', '.join(speakers[:50])}{' and more' if speakers[50:] else ''}.")
    return [Table("Recordings", ["split", "speakers", "clips", "minutes"], rows, notes)] if rows else []
