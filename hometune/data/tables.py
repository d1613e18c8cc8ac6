"""Read a user's table as rows of strings: CSV with any separator, a spreadsheet, or Parquet."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hometune.common import InputError
from hometune.data.text import MAX_TEXT_BYTES, check_file_size, clean_text, read_text

MAX_ROWS = 100_000
MAX_TITLE_ROWS = 50
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *SPREADSHEET_SUFFIXES)


class Sheet(NamedTuple):
    header: list[str]  # empty if the table has none
    rows: dict[int, list[str]]  # the non-empty rows below the header, by row number
    title_rows: dict[int, list[str]]  # the non-empty rows above it
    separator: str = ""


def normalize_heading(heading: str) -> str:
    return re.sub(r"\((s|sec|seconds|с|сек)\)|[\W_]", "", heading.lower())


def parse_delimited(path: Path, text: str, separator: str) -> list[list[str]]:
    """With tabs or pipes, quotes are literal unless all of them enclose whole cells, as a spreadsheet writes them.

    Common Voice has sentences that are one quotation, so there it also takes a sign that only a spreadsheet leaves.
    """
    mark = re.escape(separator)
    unquoted = re.sub(rf'(?m)(?<![^{mark}\n])"([^"{mark}]|"")*" *(?={mark}|$)', "", text)
    is_common_voice = text.startswith("client_id") and not re.search(r'(?m)^"|""|\t"[^"\t]*\n', text)
    has_literal_quotes = separator in "\t|" and (is_common_voice or re.search(rf'(?m)(^|{mark})"', unquoted))
    options: dict = {"quoting": csv.QUOTE_NONE} if has_literal_quotes else {}
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=f'{separator} "' in text, **options)
    try:
        return list(reader)
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}. Is a quote left open?") from error


def format_cell(value: object) -> str:
    """A spreadsheet stores 24 as 24.0."""
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_binary_sheets(path: Path) -> list[list[list[str]]]:
    import pyarrow.parquet
    import python_calamine

    check_file_size(path, MAX_TEXT_BYTES)
    sheets: Iterable[Sequence[Sequence[object]]]
    try:
        if path.suffix.lower() == ".parquet":
            file = pyarrow.parquet.ParquetFile(path)
            check_row_count(path, file.metadata.num_rows)
            names = [field.name for field in file.schema_arrow if not pyarrow.types.is_nested(field.type)]
            sheets = [[names, *zip(*file.read(names).to_pydict().values(), strict=True)]]
        else:
            members = zipfile.ZipFile(path).infolist() if zipfile.is_zipfile(path) else []
            if sum(member.file_size for member in members) > MAX_TEXT_BYTES:
                raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES / 1e6:g} MB when unpacked")
            workbook = python_calamine.load_workbook(path)
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
                for name in workbook.sheet_names
            ]
    except (pyarrow.ArrowException, python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot be read as a {path.suffix} table ({error})") from error
    return [[list(map(format_cell, row)) for row in sheet] for sheet in sheets]


def check_row_count(path: Path, row_count: int) -> None:
    if row_count > MAX_ROWS + MAX_TITLE_ROWS:
        raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows.")


def find_header(rows: Sequence[list[str]], is_header: Callable[[list[str]], bool]) -> int | None:
    return next((index for index, cells in enumerate(rows[:MAX_TITLE_ROWS]) if cells and is_header(cells)), None)


def sniff_separator(text: str, separators: str, is_header: Callable[[list[str]], bool]) -> str:
    """Return the separator that yields the widest header or, without a header, the first that most rows contain."""
    lines = [line[:10_000] for line in text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS] if line.strip()]

    def score(separator: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
        index = find_header(rows, is_header)
        return 0 if index is None else len(rows[index]), sum(len(cells) > 1 for cells in rows)

    return max(separators, key=score)


def read_table(
    path: Path, language: str, is_header: Callable[[list[str]], bool], max_bytes: int = MAX_TEXT_BYTES
) -> Sheet:
    """The header is the first row that satisfies `is_header`. Of a workbook, the sheet with such a row is read."""
    separator = ""
    if path.suffix.lower() in (".parquet", *SPREADSHEET_SUFFIXES):
        sheets = [sheet for sheet in read_binary_sheets(path) if sheet]
        sheets = [sheet for sheet in sheets if find_header(sheet, is_header) is not None] or sheets or [[]]
        if len(sheets) > 1:
            raise InputError(f"{path}: {len(sheets)} sheets could hold the table. Save the right one as its own file.")
        rows = sheets[0]
    else:
        text = read_text(path, language, max_bytes)
        check_row_count(path, sum(1 for line in io.StringIO(text) if line.strip(",;\t \n")))
        separator = sniff_separator(text, "\t|;,", is_header)
        rows = parse_delimited(path, text, separator)
    index = find_header(rows, is_header)
    header, header_number = ([], 0) if index is None else (rows[index], index + 1)
    numbered = {n: cells for n, cells in enumerate(rows, 1) if clean_text("".join(cells)) and cells != header}
    numbered = {number: cells for number, cells in numbered.items() if not cells[0].lower().startswith("sep=")}
    check_row_count(path, len(numbered))
    body = {number: cells for number, cells in numbered.items() if number > header_number}
    return Sheet(header, body, {number: cells for number, cells in numbered.items() if number not in body}, separator)
