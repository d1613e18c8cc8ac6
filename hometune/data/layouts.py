"""Read a directory of recordings into rows: with manifests, as LibriSpeech or Kaldi, or with sidecar transcripts."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pysubs2

from hometune import common
from hometune.common import InputError
from hometune.data import archives, manifests, paths, tables
from hometune.data.manifests import Record, Row, normalize_speaker
from hometune.data.text import clean_text, fold_name, read_text

MANIFEST_NAME = re.compile(r"(?i)metadata\.(csv|tsv|jsonl|parquet|xlsx)|validated\.tsv|manifest\.jsonl?|wav\.scp")
SIDECAR_SUFFIXES = (".txt", ".lab", ".vtt", ".srt")  # A later one takes precedence.
MAX_SIDECAR_BYTES = 10_000_000
LABEL_TIME = r'"?(\d+[.,]\d+(?:[eE][-+]\d+)?)"?'
LABEL_LINE = re.compile(rf"\s*{LABEL_TIME}(?:\s+|[,;]){LABEL_TIME}(?:(?:\s+|[,;](?! ))(.*))?")  # start, end, text
# Directory names that identify a session, a split or a file type, and so not a speaker.
NOT_A_SPEAKER = re.compile(
    r"(?i)(day|session|take|part|batch|week|chapter|день|сессия)[\W_]*\d+|\d{4}-\d\d(-\d\d)?|train|dev|test|wavs?|clips|audio"
)


def read_key_values(path: Path, language: str) -> dict[str, str]:
    """Read "key value" lines, as in Kaldi's files and LibriSpeech's transcripts."""
    pairs = (clean_text(line).partition(" ") for line in read_text(path, language).split("\n"))
    return {key: value for key, _, value in pairs if key}


def read_kaldi_records(directory: Path, language: str, problems: list[str]) -> Iterator[Record]:
    recordings = read_key_values(directory / "wav.scp", language)
    optional = (directory / name for name in ("utt2spk", "segments"))
    speakers, segments = (read_key_values(path, language) if path.exists() else {} for path in optional)
    for utterance, text in read_key_values(directory / "text", language).items():
        location, (recording, *times) = f"{directory / 'text'}, {utterance}", segments.get(utterance, utterance).split()
        if (name := recordings.get(recording, "|")).endswith("|"):
            problems.append(f"{location}: wav.scp gives no file for {recording}. Commands in it are never run.")
            continue
        # Kaldi's paths are relative to the recipe's directory, which is usually two levels up.
        roots = [root for root in [directory, *directory.resolve().parents[:2], Path()] if (root / name).is_file()]
        values = {"file": str(((roots or [directory])[0] / name).resolve()), "text": text}
        span = dict(zip(("start", "end"), [time for time in times if time != "-1"], strict=False))
        yield location, values | span | {"speaker": speakers.get(utterance, "")}


def read_subtitle_records(path: Path, text: str) -> list[Record]:
    text, records = re.sub(r"<v[\w.]* ([^>]+)>", "\ue000\\1\ue000", text), []  # pysubs2 drops WebVTT's speaker tag.
    if is_vtt := text.lstrip().startswith("WEBVTT"):  # It also takes notes and cue identifiers for text.
        text = "\n".join(re.findall(r"(?m)^.*-->.*\n(?:.+\n?)*", text))
    for number, cue in enumerate(pysubs2.SSAFile.from_string(text, "vtt" if is_vtt else "srt"), 1):
        parts = html.unescape(cue.plaintext).split("\ue000")
        values = {"text": " ".join(parts[::2]), "start": str(cue.start / 1000), "end": str(cue.end / 1000)}
        records.append((f"{path}, cue {number}", values | ({"speaker": parts[1]} if parts[1:] else {})))
    if not records:
        raise InputError(f"{path}: no subtitle cues found.")
    return records


def read_sidecar_records(path: Path, language: str) -> list[Record]:
    """Read subtitles or Audacity labels as spans, and any other text as the transcript of the whole recording."""
    text, records = read_text(path, language, MAX_SIDECAR_BYTES), []
    if path.suffix.lower() in (".srt", ".vtt") or re.search(r"\d --> \d", text):
        return read_subtitle_records(path, text)
    for number, line in enumerate(text.split("\n"), 1):
        if label := LABEL_LINE.fullmatch(line):
            span = {"start": label[1].replace(",", "."), "end": label[2].replace(",", ".")}
            records.append((f"{path}, line {number}", span | {"text": re.sub(r'^"(.*)"$', r"\1", label[3] or "")}))
    # Audacity writes a label's frequency range on a further line that starts with a backslash.
    if records and len(records) != sum(bool(line.strip()) and line[0] != "\\" for line in text.split("\n")):
        raise InputError(f"{path}: only some lines start with two times, so it is neither labels nor a transcript.")
    return records or [(str(path), {"text": text})]


def infer_speakers(directory: Path, parents: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Map each relative parent directory to a speaker: its outermost level that could name one and that varies."""
    names = {parts: [fold_name(part) for part in parts if not NOT_A_SPEAKER.fullmatch(part)] for parts in parents}
    while min(map(len, names.values()), default=0) > 1 and len({parts[0] for parts in names.values()}) == 1:
        names = {key: parts[1:] for key, parts in names.items()}
    outer_names = defaultdict(set)
    for outer, *inner in filter(None, names.values()):
        for name in inner:
            outer_names[name].add(outer)
    for name, containers in outer_names.items():
        if len(containers) > 1:
            first, second = sorted(containers)[:2]
            raise InputError(
                f"{directory}: the layout is ambiguous. {name!r} is inside both {first!r} and {second!r}, so either "
                "level could be the speaker. Use one directory per speaker, or a manifest with a speaker column."
            )
    return {key: normalize_speaker(parts[0]) if parts else "" for key, parts in names.items()}


def read_loose_files(
    directory: Path, file_paths: Sequence[Path], language: str, keywords: bool, problems: list[str]
) -> list[Row]:
    """Read speaker/clip.m4a with clip.txt beside it and, for keywords, word/clip.wav or word/speaker/clip.wav."""
    sidecars = {
        fold_name(str(path.with_suffix(""))): path
        for suffix in SIDECAR_SUFFIXES
        for path in file_paths
        if path.suffix.lower() == suffix and not re.match(r"(?i)readme|licen[cs]e|notes|names", path.name)
    }
    sidecars = {re.sub(rf"\.({language}|labels)$", "", stem): path for stem, path in sidecars.items()}  # talk.en.srt
    librispeech: dict[str, str] = {}
    for stem in [stem for stem in sidecars if stem.endswith(".trans")]:
        librispeech |= read_key_values(sidecars.pop(stem), language)
    entries: list[tuple[str, dict[str, str], tuple[str, ...]]] = []  # with the directories that name the speaker
    unused = set(sidecars.values())
    for path in filter(paths.is_audio, file_paths):
        parents, file = path.relative_to(directory).parts[:-1], {"file": str(path.relative_to(directory))}
        sidecar = sidecars.get(fold_name(str(path.with_suffix("")))) or sidecars.get(fold_name(str(path)))
        if path.stem in librispeech:
            entries.append((str(path), file | {"text": librispeech[path.stem], "speaker": path.stem.split("-")[0]}, ()))
        elif sidecar:
            unused.discard(sidecar)
            try:
                entries += [
                    (origin, file | values, parents) for origin, values in read_sidecar_records(sidecar, language)
                ]
            except InputError as error:
                problems.append(str(error))
        elif keywords and parents:
            speaker = (
                {"speaker": path.stem.split("_nohash_")[0][-8:]} if "_nohash_" in path.stem else {}
            )  # Speech Commands
            entries.append((str(path), file | {"text": fold_name(parents[0])} | speaker, parents[1:]))
        else:
            problems.append(f"{path}: no {path.stem}.txt beside it holds its transcript, and there is no manifest.")
    problems += [
        f"{path}: no recording of this name is beside it." for path in sorted(unused) if path.parent != directory
    ]
    speakers = infer_speakers(directory, list({parents for _, _, parents in entries}))
    records = [(origin, {"speaker": speakers[parents]} | values) for origin, values, parents in entries]
    return manifests.convert_records(directory, records, problems)


def find_manifests(directory: Path, file_paths: Sequence[Path]) -> list[Path]:
    """Return the one manifest in `directory` or, without one, those of its subdirectories."""
    top_level = [path for path in file_paths if path.parent == directory]
    candidates = [path for path in top_level if MANIFEST_NAME.fullmatch(path.name)]
    candidates = candidates or [path for path in top_level if path.suffix.lower() in (*tables.TABLE_SUFFIXES, ".jsonl")]
    candidates = candidates or [path for path in file_paths if MANIFEST_NAME.fullmatch(path.name)]
    for parent in {path.parent for path in candidates}:
        if len(names := [path.name for path in candidates if path.parent == parent]) > 1:
            raise InputError(f"{parent} holds several tables ({', '.join(names)}). Give the path of one.")
    return candidates


def select_split(directory: Path, file_paths: list[Path], is_training: bool) -> list[Path]:
    """Of a dataset with train/ and test/, as on Hugging Face, keep only the part that fits the flag."""
    names = {path: {part.lower() for part in path.relative_to(directory).parts[:-1][:2]} for path in file_paths}
    has_manifest = any(path.parent == directory and MANIFEST_NAME.fullmatch(path.name) for path in file_paths)
    if has_manifest or not {"train", "test"} <= set().union(*names.values()):
        return file_paths
    common.log(f"{directory} has train/ and test/. Reading {'all but test/' if is_training else 'test/ only'}.")
    return [path for path in file_paths if ("test" in names[path]) != is_training]


def apply_keyword_labels(row: Row) -> Row:
    """Keyword datasets keep other words in _unknown_, and noise in _silence_ or _background_noise_."""
    labels = {fold_name(name) for name in (row.text, *row.path.parts[-3:-1])}
    if labels & {"_silence_", "_background_noise_"}:
        return replace(row, text="", kind="noise")
    return replace(row, kind="unknown") if "_unknown_" in labels else row


def read_archive(path: Path, language: str, problems: list[str], keywords: bool, is_training: bool) -> list[Row]:
    """An archive may come from someone else, so its rows may refer to its own files only."""
    directory, inner_problems, rows = archives.unpack_archive(path), list[str](), []
    file_paths = select_split(directory, paths.list_files(directory), is_training)
    try:
        for row in read_directory(directory, file_paths, language, keywords, inner_problems):
            if row.path.resolve().is_relative_to(directory.resolve()):
                rows.append(replace(row, origin=row.origin.replace(str(directory), str(path))))
            else:
                inner_problems.append(f"{row.origin}: the file is outside the archive.")
    except InputError as error:
        raise InputError(str(error).replace(str(directory), str(path))) from error
    problems += [problem.replace(str(directory), str(path)) for problem in inner_problems]
    return rows


def read_manifest(path: Path, language: str, problems: list[str]) -> list[Row]:
    if path.name == "wav.scp":
        return manifests.convert_records(
            path.parent, list(read_kaldi_records(path.parent, language, problems)), problems
        )
    return manifests.read_manifest(path, language, problems)


def read_directory(
    directory: Path, file_paths: Sequence[Path], language: str, keywords: bool, problems: list[str]
) -> list[Row]:
    """Read the manifests, and the audio files that are not below one of them."""
    manifest_paths = find_manifests(directory, file_paths)
    rows = [row for path in manifest_paths for row in read_manifest(path, language, problems)]
    covered, listed = {path.parent for path in manifest_paths}, {row.path.resolve() for row in rows}
    loose = [path for path in file_paths if covered.isdisjoint(path.parents) and path.resolve() not in listed]
    return rows + read_loose_files(directory, loose, language, keywords, problems)


def read_rows(
    path: Path, language: str, problems: list[str], keywords: bool = False, is_training: bool = True
) -> list[Row]:
    """Return the readable rows under `path`, and add a line to `problems` for each other one."""
    paths.index_directory.cache_clear()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.is_dir():
        file_paths = select_split(path, paths.list_files(path), is_training)
        rows = read_directory(path, file_paths, language, keywords, problems)
        for archive in filter(archives.is_archive, file_paths):
            rows += read_archive(archive, language, problems, keywords, is_training)
    elif archives.is_archive(path):
        rows = read_archive(path, language, problems, keywords, is_training)
    elif paths.is_audio(path):  # One take, with its sidecar.
        sidecars = [
            other
            for other in path.parent.iterdir()
            if other.name.startswith(f"{path.stem}.") and not paths.is_audio(other)
        ]
        rows = read_loose_files(path.parent, [path, *sidecars], language, keywords, problems)
    else:
        rows = read_manifest(path, language, problems)
    tables.check_row_count(path, len(rows))
    return list(map(apply_keyword_labels, rows)) if keywords else rows
