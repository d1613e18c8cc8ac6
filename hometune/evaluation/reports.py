"""Print reports and write their files. Users' text stays text in all of them."""

import csv
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hometune import common
from hometune.common import Clip, Estimate, Report, Table


def split_wide_table(table: Table, max_width: int) -> Iterator[Table]:
    """Yield tables that each repeat the first column and fit `max_width` without breaking a word or a number."""
    rows = table.get_rows("summary")
    widths = [common.get_column_width(column) or 16 for column in zip(table.columns, *rows, strict=True)]
    groups: list[list[int]] = [[0]]
    for index in range(1, len(widths)):
        if groups[-1][1:] and sum(widths[column] + 2 for column in [*groups[-1], index]) > max_width:
            groups.append([0])
        groups[-1].append(index)
    for group in groups:
        header, *body = ([row[column] for column in group] for row in [table.columns, *rows])
        title = table.title if group is groups[0] else f"{table.title}, continued"
        yield Table(title, header, body, table.notes if group is groups[-1] else ())


def print_report(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    max_width = shutil.get_terminal_size().columns
    common.print_tables([part for table in tables for part in split_wide_table(table, max_width)], notes)


def print_results(results: Mapping[str, Any]) -> None:
    """Print the contents of a results.json that this version wrote."""
    tables = [Table(table["title"], table["columns"], table["summary"], table["notes"]) for table in results["tables"]]
    legend = "* marks a significant change. results.md has the 95% intervals and the counts."
    verdict = [f"Verdict: {results['verdict']['decision']}", *(f"- {line}" for line in results["verdict"]["reasons"])]
    print_report(tables, [*results["notes"], legend, "", *verdict])


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Prefix an apostrophe to any cell that a spreadsheet would run as a formula."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # The BOM tells Excel the encoding.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        for row in rows:
            writer.writerow(["'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell for cell in row])


def write_transcripts(
    path: Path, sets: Mapping[str, Sequence[Clip]], columns: Mapping[str, Mapping[Clip, object]]
) -> None:
    rows = [["set", "source", "speaker", "kind", "reference", *columns, "audio"]]
    for name, clips in sets.items():
        for clip in clips:
            values = [str(column.get(clip, "")) for column in columns.values()]
            rows.append([name, clip.origin, clip.speaker, clip.kind, clip.text, *values, clip.source.get("file", "")])
    write_csv(path, rows)


def create_axes(width: float = 7, height: float = 4.5) -> Any:
    import matplotlib.figure

    matplotlib.rcParams["text.parse_math"] = False  # A "$" in a user's text is not TeX.
    axes = matplotlib.figure.Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def get_error_bars(estimates: Sequence[Estimate]) -> list[list[float]]:
    return [[each.value - each.low for each in estimates], [each.high - each.value for each in estimates]]


def write_model_card(directory: Path, report: Report, counts: Mapping[str, int]) -> None:
    """The card is published with the model, so it holds numbers only: no text, names or paths."""
    base = report.details["base"]
    lines = [] if " " in base["licence"] else ["---", f"license: {base['licence']}", "---", ""]
    lines += [f"# {common.escape_markdown(base['model'])}, fine-tuned with hometune", ""]
    lines += [f"The base model's license ({base['licence']}) applies to it.", ""]
    lines += [f"- {name}: {count}" for name, count in counts.items()]
    lines += [f"- {name}, held out: {value:.1f}%" for name, value in report.headline.items()]
    (directory / "README.md").write_text("\n".join([*lines, f"- verdict: {report.decision}", ""]), encoding="utf-8")
