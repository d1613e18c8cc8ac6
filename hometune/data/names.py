"""Read a list of names, each with an optional pronunciation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hometune import common
from hometune.common import InputError
from hometune.data import tables
from hometune.data.text import clean_text, read_text

MAX_NAME_COUNT = 200
MAX_NAME_LENGTH = 60  # characters
MAX_FILE_BYTES = 100_000
NAME_HEADING = re.compile(
    r"(product|brand|full|first|last|given|family|company|place|drug)?names?|surnames?|products?|brands?|terms?|words?|"
    r"vocabulary|имя|имена|фамилия|названи[ея]|термины?|слов[оа]"
)
PRONUNCIATION_HEADING = re.compile(
    r"soundslike|pronunciation|pronounced(as)?|spoken(as)?|say(as)?|phonetic|произношение"
)
AMBIGUOUS_HEADINGS = ("word", "term", "brand")  # Each is also a name.


@dataclass(frozen=True)
class Name:
    text: str
    sounds_like: str = ""


def find_columns(cells: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if pattern.fullmatch(tables.normalize_heading(cell))]


def is_header(cells: Sequence[str]) -> bool:
    """A row such as "Word" or "Word = werd" lists a name; "Word:" and "Word, Sounds like" are headers."""
    if not (columns := find_columns(cells, NAME_HEADING)):
        return False
    is_ambiguous = cells[columns[0]].strip().lower() in AMBIGUOUS_HEADINGS
    return not is_ambiguous or bool(find_columns(cells, PRONUNCIATION_HEADING))


def read_sheet(path: Path, language: str) -> tables.Sheet:
    if path.suffix.lower() in tables.TABLE_SUFFIXES:
        return tables.read_table(path, language, is_header, MAX_FILE_BYTES)
    lines = enumerate(read_text(path, language, MAX_FILE_BYTES).split("\n"), 1)
    rows = {number: line.replace("|", "\t").split("\t") for number, line in lines if clean_text(line)}
    rows = {number: re.split("=", cells[0]) + cells[1:] for number, cells in rows.items()}
    header_number = next((number for number in list(rows)[:4] if is_header(rows[number])), 0)
    title_rows = {number: cells for number, cells in rows.items() if number < header_number}
    return tables.Sheet(rows.get(header_number, []), {n: c for n, c in rows.items() if n > header_number}, title_rows)


def read_entries(path: Path, language: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the cells of each entry: its name, then its pronunciation if it has one."""
    header, rows, title_rows, _ = read_sheet(path, language)
    rows = {number: cells for number, cells in rows.items() if not cells[0].lstrip().startswith("#")}
    for number, cells in title_rows.items():
        title = clean_text(" ".join(cells))
        if (
            len(title.split()) == 1
            and not title.startswith("#")
            and not title.endswith(":")
            and number + 1 in {*title_rows, min(rows, default=0) - 1}
        ):
            raise InputError(f"{path}, line {number}: {title!r} is above a heading. Remove one of them.")
    name_columns = find_columns(header, NAME_HEADING)
    if len(name_columns) > 1:
        headings = " and ".join(repr(header[index]) for index in name_columns)
        raise InputError(f"{path}: both {headings} could hold the names. Keep one such column.")
    columns = name_columns + find_columns(header, PRONUNCIATION_HEADING)[:1]
    has_row_ids = all(cells[0].strip().isdecimal() and clean_text("".join(cells[1:])) for cells in rows.values())
    for index, (number, cells) in enumerate(rows.items()):
        if len(list(filter(clean_text, header))) > 1:
            cells = [cells[column] if column < len(cells) else "" for column in columns]
            cells = [*cells[0].split("="), *cells[1:]] if clean_text(cells[0]) else []
        elif has_row_ids and path.suffix.lower() in tables.TABLE_SUFFIXES:
            cells = cells[1:]
        cells = [text for cell in cells for part in cell.split("=") if (text := clean_text(part).strip(',;" '))]
        if index == 0 and not header and len(cells) == 1 and cells[0].lower() in AMBIGUOUS_HEADINGS:
            advice = f"Write '{cells[0]}:' for a heading, or move it down the list."
            raise InputError(f"{path}, line {number}: {cells[0]!r} could be a heading or a name. {advice}")
        if cells:
            yield f"{path}, line {number}", cells


def read_names(paths: Sequence[Path], language: str = "en") -> list[Name]:
    """Read one name per line, or "Name = sounds like". Empty lines, # comments and a heading are skipped."""
    names: dict[str, Name] = {}
    problems = []
    for location, cells in (entry for path in paths for entry in read_entries(path, language)):
        name = Name(re.sub(r"^([-*•]|\d+[.)]) ", "", cells[0]), *cells[1:2])
        subject = f"{location}: {name.text[:MAX_NAME_LENGTH]!r}"
        if len(cells) > 2 or (not name.sounds_like and re.search(r"[,;]", name.text)):
            problems.append(f"{subject} may be several names. Write one per line, or 'Name = sounds like'.")
        elif max(map(len, cells)) > MAX_NAME_LENGTH:
            problems.append(f"{subject} is longer than the limit of {MAX_NAME_LENGTH} characters.")
        elif name.text.endswith(":") or find_columns([name.text], PRONUNCIATION_HEADING) and " " in name.text:
            problems.append(f"{subject} looks like a title. Remove it, or start the line with #.")
        elif not common.split_words(name.text):
            problems.append(f"{subject} has no letters or digits.")
        elif (first := names.setdefault(name.text.lower(), name)) != name:
            problems.append(f"{subject} is already listed as {first.text!r}, with another spelling or pronunciation.")
    if problems:
        raise InputError("\n".join(problems))
    if not 1 <= len(names) <= MAX_NAME_COUNT:
        raise InputError(f"{', '.join(map(str, paths))}: {len(names)} names; the limit is 1 to {MAX_NAME_COUNT}.")
    return list(names.values())
