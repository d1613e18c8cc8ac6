"""Read a manifest into rows: a table or JSON lines. No audio is opened here."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hometune.common import InputError
from hometune.data import paths, tables
from hometune.data.audio import Span
from hometune.data.text import clean_text, fold_name, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Headings of each field, normalized by `tables.normalize_heading`. Earlier ones take precedence.
HEADINGS = {
    "file": "filename audiofilepath path filepath file audiopath audiofile audiofilename wavfilename audio wav clip "
    "recording файл имяфайла путь аудио запись",
    "text": "text sentence transcript transcription phrase utterance word label текст фраза расшифровка транскрипция",
    "speaker": "speaker speakerid clientid speakername spk spkid voice person диктор говорящий спикер голос",
    "start": "start starttime begin offset начало",
    "end": "end endtime stop конец",
    "duration": "duration длительность",
    "kind": "kind тип",
}

Record = tuple[str, dict[str, str]]  # location, and values by field


@dataclass(frozen=True)
class Row:
    origin: str  # file and row, for messages
    path: Path
    text: str
    speaker: str = ""
    kind: str = ""
    span: Span | None = None  # None for the whole file


def normalize_speaker(name: str) -> str:
    """Treat "Anna" and "anna" as one speaker, and 0024 and 24 too, since Excel drops the zeros."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", fold_name(clean_text(name)))


def match_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the candidate columns of each field."""
    headings = list(map(tables.normalize_heading, header))
    columns = {
        field: [index for name in names.split() for index, heading in enumerate(headings) if heading == name]
        for field, names in HEADINGS.items()
    }
    if len(columns["text"]) > 1:  # Beside a transcript column, "label" and "word" mean something else.
        columns["text"] = [i for i in columns["text"] if headings[i] not in ("label", "word")] or columns["text"]
    return {field: indices for field, indices in columns.items() if indices}


def is_header(cells: Sequence[str]) -> bool:
    return {"file", "text"} <= set(match_columns(cells))


def make_record(location: str, header: Sequence[str], columns: dict[str, list[int]], cells: list[str]) -> Record:
    cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
    for field, (first, *others) in columns.items():
        for other in others:
            can_conflict = field == "text" or header[other].lower() == header[first].lower()
            if can_conflict and cells[other] not in ("", cells[first]):
                raise InputError(f"{location}: {header[first]!r} and {header[other]!r} could both be the {field}.")
    return location, {field: cells[indices[0]] for field, indices in columns.items()}


def infer_header(path: Path, sheet: tables.Sheet) -> list[str]:
    """Without a header, accept "file,text", LJSpeech's "id|text|normalized text" and Piper's "id|speaker|text"."""
    rows = list(sheet.rows.values())[:100]
    column_count = max(map(len, rows), default=0)
    if any(os.path.isfile(paths.resolve_file(path.parent, cells[0])) for cells in rows[:1]):
        if sheet.separator == "|" and column_count == 3:
            word_counts = [sum(len(cells[i].split()) for cells in rows if len(cells) == 3) for i in (1, 2)]
            return (
                ["file", "speaker", "text"] if 2 * word_counts[0] < word_counts[1] else ["file", "text", "normalized"]
            )
        if min(map(len, rows)) == 2:
            return ["file", "text"]
    raise InputError(f"{path}: no header row names a file column and a text column, as in 'file_name,text,speaker'.")


def is_text_split(header: Sequence[str], cells: Sequence[str], text_index: int, min_cell_count: int) -> bool:
    """Whether an unquoted separator moved the end of the text into the next column. Two of three signs suffice."""
    if text_index + 1 >= min(len(cells), len(header)):
        return False
    next_cell = cells[text_index + 1]
    has_extra_space = next_cell.startswith(" ") and not header[text_index + 1].startswith(" ")
    return sum([has_extra_space, next_cell.endswith((".", "?", "!")), len(cells) > min_cell_count]) >= 2


def read_table_records(path: Path, language: str, problems: list[str]) -> Iterator[Record]:
    sheet = tables.read_table(path, language, is_header)
    header = sheet.header or infer_header(path, sheet)
    columns, min_cell_count = match_columns(header), min(map(len, sheet.rows.values()), default=0)
    column_count = max(index for index, heading in enumerate(header) if heading.strip()) + 1
    for number, cells in sheet.rows.items():
        location = f"{path}, row {number}"
        if any(map(clean_text, cells[column_count:])) or (
            sheet.separator in (",", ";") and is_text_split(header, cells, columns["text"][0], min_cell_count)
        ):
            problems.append(f"{location}: more cells than expected. Put quotes around text with {sheet.separator!r}.")
        elif any("\n" in cell and re.search(rf"(?i)\.({'|'.join(paths.AUDIO_SUFFIXES)})\b", cell) for cell in cells):
            raise InputError(f"{location}: a quote opens here and does not close, which swallows the rows below.")
        else:
            yield make_record(location, header, columns, cells)


def read_json_records(path: Path, language: str, problems: list[str]) -> Iterator[Record]:
    text = read_text(path, language)
    lines = text.split("\n")
    with contextlib.suppress(ValueError, RecursionError):  # A JSON array is read as one object per line.
        lines = [json.dumps(entry) for entry in json.loads(text)] if text.lstrip().startswith("[") else lines
    numbered_lines = [(number, line) for number, line in enumerate(lines, 1) if clean_text(line)]
    tables.check_row_count(path, len(numbered_lines))
    for number, line in numbered_lines:
        location = f"{path}, row {number}"
        try:
            entry = json.loads(line.strip("\ufeff\x1a"), parse_int=str, parse_float=str)
            scalars = {name: value or "" for name, value in entry.items() if isinstance(value, str | None)}
        except ValueError, AttributeError, RecursionError:
            problems.append(f"{location}: not a JSON object. Each line must hold one.")
            continue
        if is_header(list(scalars)) and match_columns(list(scalars)).keys() == match_columns(list(entry)).keys():
            yield make_record(location, list(scalars), match_columns(list(scalars)), list(scalars.values()))
        else:
            problems.append(f'{location}: needs plain values for "audio_filepath" and "text".')


def parse_seconds(text: str, has_decimal_comma: bool) -> float:
    """Accept 75.5, 75,5, 1:15.5 and 0:01:15.5."""
    number = re.sub(r"[\s']|s$", "", text)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number) and not has_decimal_comma:
        raise ValueError(f"the time {text!r} could be read in two ways. Write it with a decimal point")
    number = re.sub(r"[.,](?=\d{3}[.,])", "", number).replace(",", ".")  # A mark before another groups thousands.
    if not re.fullmatch(r"(\d+:){0,2}(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", number):
        raise ValueError(f"the time {text!r} is not a number of seconds, or minutes:seconds")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(number.split(":"))))


def parse_span(values: dict[str, str], has_decimal_comma: bool) -> Span | None:
    """A duration without a start only describes the file, as in NeMo."""
    if not values.get("start") and not values.get("end"):
        return None
    start = parse_seconds(values.get("start", "0"), has_decimal_comma)
    if values.get("end"):
        end = parse_seconds(values["end"], has_decimal_comma)
    elif values.get("duration"):
        end = start + parse_seconds(values["duration"], has_decimal_comma)
    else:
        return start, None
    if end <= start:
        raise ValueError(f"the end ({end:g} s) is not after the start ({start:g} s)")
    return start, end


def convert_records(directory: Path, records: Sequence[Record], problems: list[str]) -> list[Row]:
    times = [values.get(field, "") for _, values in records for field in ("start", "end", "duration")]
    has_decimal_comma = any(re.fullmatch(r"0,\d+|\d+,(\d\d?|\d{4,})", time) for time in times)
    rows = []
    for location, values in records:
        try:
            span = parse_span(values, has_decimal_comma)
        except ValueError as error:
            problems.append(f"{location}: {error}.")
            continue
        if not re.search(r"(^|[\\/])\.(_[^\\/]*|DS_Store)$", values["file"]):
            speaker, kind = normalize_speaker(values.get("speaker", "")), fold_name(clean_text(values.get("kind", "")))
            path = paths.resolve_file(directory, values["file"])
            rows.append(Row(location, path, clean_text(values["text"]), speaker, kind, span))
    return rows


def read_manifest(path: Path, language: str, problems: list[str]) -> list[Row]:
    if path.suffix.lower() == ".numbers":
        raise InputError(f"{path}: export this table from Numbers as CSV or Excel.")
    read_records = read_json_records if path.suffix.lower() in JSON_SUFFIXES else read_table_records
    return convert_records(path.parent, list(read_records(path, language, problems)), problems)
