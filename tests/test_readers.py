"""Text files, tables, names files and directory layouts, as people save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from helpers import write_noise
from hypothesis import given
from hypothesis import strategies as st

from hometune.common import InputError
from hometune.data import layouts, tables, text
from hometune.data.names import Name, read_names


def read_rows(path, language="en", **options):
    problems = []
    rows = layouts.read_rows(Path(path), language, problems, **options)
    assert not problems
    return rows


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")


def write_workbook(path, rows):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.create_sheet("Notes").append(["Recorded in March"])
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("metadata.csv", 'file_name,text,speaker\na.wav,"Да, это так.",Anna\n', "utf-8"),
        ("metadata.csv", 'file_name, text, speaker\na.wav, "Да, это так.", Anna\n', "utf-8"),
        ("METADATA.CSV", 'Speaker ID,Transcript,File\r\n\r\n,,\r\nanna ,"Да, это так.",A.WAV\r\n', "utf-8-sig"),
        ("list.csv", "Записи за март;;\r\n;;\r\nФайл;Текст;Диктор\r\n.\\a.wav;Да, это так.;Anna\r\n", "cp1251"),
        ("list.csv", "sep=;\nfile;text;speaker;\na;Да, это так.;Anna;\n", "utf-8"),
        ("list.tsv", 'path\tsentence\tspeaker\r\na.wav\t"Да, это так."\tAnna\r\n', "utf-16"),
        ("metadata.csv", "a|Anna|Да, это так.\n", "utf-8"),
        (
            "manifest.json",
            '{"audio_filepath": "a.wav", "text": "Да, это так.", "speaker": "Anna", "duration": 1}',
            "utf-8",
        ),
    ],
)
def test_manifest_variants_give_the_same_row(tmp_path, name, content, encoding):
    path = write_noise(tmp_path / "a.wav", 0)
    (tmp_path / name).write_bytes(content.encode(encoding))
    (tmp_path / f"._{name}").write_bytes(b"\0\5")
    (row,) = read_rows(tmp_path)
    assert (row.path.samefile(path), row.text, row.speaker, row.span) == (True, "Да, это так.", "anna", None)


@pytest.mark.parametrize(
    ("content", "encoding", "language"),
    [
        ("Zoë ordered a café crème.", "cp1252", "en"),
        ("René\nGünther", "cp1252", "en"),
        ("René\nGünther", "cp1252", "ru"),
        ("Só amanhã é possível.", "cp1252", "pt"),
        ("It’s fine — really.", "cp1252", "en"),
        ("Größe und Übung.", "cp1252", "de"),
        ("Zażółć gęślą.", "cp1250", "pl"),
        ("Да", "cp1251", "ru"),
        ("Привет", "cp1251", "en"),
        ("Ёж, iPhone и ещё.", "utf-8", "en"),
        ("Zoë 👩‍🔧 ✅", "utf-8", "en"),
        ("Zoë", "utf-16-le", "en"),
        ("Hi", "ascii", "en"),
        ("今日は晴れです。", "cp932", "ja"),
    ],
)
def test_text_is_decoded_in_any_windows_locale(content, encoding, language):
    Path("a.txt").write_bytes(content.encode(encoding))
    assert text.read_text(Path("a.txt"), language) == content


@pytest.mark.parametrize(("content", "encoding"), [("Zażółć gęślą.", "cp1250"), ("André", "mac_roman")])
def test_ambiguous_encoding_is_named(content, encoding):
    Path("a.txt").write_bytes(content.encode(encoding))
    with pytest.raises(InputError, match="encoding.*UTF-8"):
        text.read_text(Path("a.txt"))


@given(
    st.lists(st.text("ab ,;\"'=Яé", min_size=1).map(lambda t: " ".join(t.split())).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_that_a_spreadsheet_writes_is_read_back(texts, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([["text", "file"], *([each, "a.wav"] for each in texts)])
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a.csv").write_bytes(table.getvalue().encode("utf-8-sig"))
        assert [row.text for row in read_rows(directory)] == texts


@pytest.mark.parametrize("speaker_column", ["client_id", "speaker"])
def test_quotes_in_a_tsv_are_literal(tmp_path, speaker_column):
    texts = ['"Go on, she said.', '"Yes," he said.']
    rows = [f"s\t{write_noise(tmp_path / 'clips' / f'{n}.mp3', n).name}\t{each}" for n, each in enumerate(texts)]
    write_files({"validated.tsv": "\n".join([f"{speaker_column}\tpath\tsentence", *rows]), "other.tsv": ""})
    assert [(row.text, row.path.exists()) for row in read_rows(tmp_path)] == [(each, True) for each in texts]


@pytest.mark.parametrize(
    "row", ["a.wav,Fine, go on.,bo", "a.wav,Fine, go on,bo", "a.wav,Pay 1,000.,bo", "a.wav,Fine, go on.,bo,"]
)
def test_unquoted_separator_is_named_even_if_the_header_has_room(row):
    write_files({"a.csv": f"file,text,speaker,kind\nb.wav,Two.,bo\n{row}\nc.wav,,bo,noise\nd.wav,Go.,al,short\n"})
    problems = []
    assert len(layouts.read_rows(Path("a.csv"), "en", problems)) == 3
    assert problems[0].startswith("a.csv, row 3: more cells")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('file,text\na.wav,"Open\nb.wav,Two\n', "row 2.*quote"),
        ("file,text\n" + "a.wav,Hi\n" * (tables.MAX_ROWS + 100), "limit of 100,000 rows"),
        ("one,two\n", "no header"),
    ],
    ids=["open quote", "too many rows", "no header"],
)
def test_unreadable_manifest_is_refused(content, message):
    write_files({"a.csv": content})
    with pytest.raises(InputError, match=message):
        read_rows("a.csv")


def test_workbook_and_parquet():
    import pyarrow.parquet

    write_workbook("a.xlsx", [["Takes"], [], ["File", "Text", "Speaker", "Start", "End"], ["a.wav", 1100, 24, 0.5, 2]])
    columns = {"file_name": ["a.wav"], "text": ["1100"], "speaker": [24], "start": [0.5], "end": [2.0], "tags": [["x"]]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "metadata.parquet")
    for name in ("a.xlsx", "."):
        assert [(row.text, row.speaker, row.span) for row in read_rows(name)] == [("1100", "24", (0.5, 2))]


def test_hugging_face_splits_are_read_by_role():
    write_files({f"data/{name}/metadata.csv": f"file_name,text\na.wav,{name}\n" for name in ("train", "test")})
    assert [row.text for row in read_rows(".")] == ["train"]
    assert [row.text for row in read_rows(".", is_training=False)] == ["test"]


SPANS = [("Hello there.", "", (0.5, 1.5)), ("Good bye.", "", (2, 3.25))]
LAYOUTS = {
    "sidecar": (
        {"Anna/a.WAV": "", "Anna/._a.wav": "", "Anna/a.txt": "Hello\nthere.\n"},
        [("Hello there.", "anna", None)],
    ),
    "ljspeech": (
        {"wavs/LJ1.wav": "", "metadata.csv": 'LJ1|"In 15, he said|"In fifteen, he said\n'},
        [('"In 15, he said', "", None)],
    ),
    "librispeech": (
        {"dev/84/12/84-12-0.flac": "", "dev/84/12/84-12.trans.txt": "84-12-0 GO ON\n"},
        [("GO ON", "84", None)],
    ),
    "kaldi": (
        {"a.wav": "", "wav.scp": "r1 a.wav\n", "text": "u1 go on\n", "utt2spk": "u1 Bo\n", "segments": "u1 r1 0.5 2\n"},
        [("go on", "bo", (0.5, 2))],
    ),
    "audacity": (
        {"a.wav": "", "a.txt": "0.500000\t1.500000\tHello there.\n\\\t100.0\t200.0\n2,000\t3,250\tGood bye.\n"},
        SPANS,
    ),
    "srt": (
        {
            "a.wav": "",
            "a.en.srt": "1\n00:00:00,500 --> 00:00:01,500\n<i>Hello</i>\nthere.\n\n"
            "2\n00:00:02,000 --> 00:00:03,250\nGood bye.\n",
        },
        SPANS,
    ),
    "vtt": (
        {
            "a.wav": "",
            "a.vtt": "WEBVTT\n\nNOTE by Bo\n\nintro\n00:00.500 --> 00:01.500 align:start\n"
            "<v Anna>Q&amp;A time.\n\nNOTE end\n\nnext\n00:02.000 --> 00:03.000\n<v Bo>Yes.\n",
        },
        [("Q&A time.", "anna", (0.5, 1.5)), ("Yes.", "bo", (2, 3))],
    ),
}


@pytest.mark.parametrize(("contents", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_directory_layouts(contents, expected):
    write_files(contents)
    rows = read_rows(".")
    assert [(row.text, row.speaker, row.span) for row in rows] == expected
    assert all(row.path.is_file() for row in rows)


def test_kaldi_commands_are_not_run():
    write_files({"wav.scp": "u1 touch executed |\n", "text": "u1 go\n"})
    problems = []
    assert not layouts.read_rows(Path(), "en", problems)
    assert "never run" in problems[0] and not Path("executed").exists()


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("day1/al day1/bo day2/al day2/bo", "al bo al bo"),
        ("al/2026-01-02 al/2026-01-03 bo/2026-01-02", "al al bo"),
        ("takes/al takes/bo", "al bo"),
        ("al/book1 al/book2 bo/book3", "al al bo"),
        ("home/al home/bo office/al office/bo", None),
        ("home/al office/al", None),
    ],
)
def test_nested_speaker_directories_are_resolved_or_refused(directories, expected):
    write_files({f"{directory}/a.{suffix}": "Hi." for directory in directories.split() for suffix in ("wav", "txt")})
    if expected:
        assert [row.speaker for row in read_rows(".")] == expected.split()
    else:
        with pytest.raises(InputError, match="ambiguous"):
            read_rows(".")


def test_keyword_directories_name_the_words():
    write_files(dict.fromkeys(["_silence_/a.wav", "_unknown_/al/a.wav", "lights on/bo/a.wav"], ""))
    rows = [(row.text, row.speaker, row.kind) for row in read_rows(".", keywords=True)]
    assert rows == [("", "", "noise"), ("_unknown_", "al", "unknown"), ("lights on", "bo", "")]


def test_json_offsets_are_spans():
    write_files({"a.jsonl": json.dumps({"audio_filepath": "a.wav", "text": "Hi.", "offset": 40, "duration": 2.5})})
    assert read_rows("a.jsonl")[0].span == (40, 42.5)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("names.txt", "Zoë\nC# = see sharp\n"),
        ("names.txt", "# mine\r\n\r\n Zoë \r\nC#\tsee sharp\r\nZoë"),
        ("names.txt", "Names:\n- Zoë,\n- C# | see sharp\n"),
        ("names.csv", 'My list;\n;\nName;Sounds like\n"Zoë";\nC#;see sharp\n'),
        ("names.csv", "Zoë,\nC#,see sharp\n"),
        ("names.csv", "ID,Team,Name,Pronunciation\n1,Sales,Zoë,\n2,IT,C#,see sharp\n"),
        ("names.csv", "1,Zoë\n2,C#,see sharp\n"),
        ("names.csv", "Name,Team\nZoë,Sales\nC# = see sharp,IT\n"),
    ],
)
def test_names_file_variants_give_the_same_names(file_name, content):
    Path(file_name).write_text(content, encoding="utf-16")
    assert read_names([Path(file_name)]) == [Name("Zoë"), Name("C#", "see sharp")]


def test_names_come_from_several_files_and_workbooks():
    write_files({"a.txt": "Slack\nWord\nTeams\n"})
    write_workbook("b.xlsx", [["Product", "Owner"], ["Zoom", "Al"]])
    assert [name.text for name in read_names([Path("a.txt"), Path("b.xlsx")])] == ["Slack", "Word", "Teams", "Zoom"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "0 names"),
        ("Ann, Bo", "several"),
        ("\n".join(map(str, range(201))), "201 names"),
        ("Word\nSlack", "heading or a name"),
        ("Slack\nName\nTeams", "above a heading"),
        ("First name\tLast name\nAl\tBo", "both 'First name' and 'Last name'"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_names_file_is_refused(content, message):
    write_files({"names.txt": content})
    with pytest.raises(InputError, match=message):
        read_names([Path("names.txt")])


@pytest.mark.parametrize(
    "line", ["0.5;2.0;Yes, go.", '"0.5","2.0","Yes, go."', "5.0E-01\t2,0\t\x1b[32mYes, go.\x1b[0m"]
)
def test_labels_may_be_saved_by_a_spreadsheet(line):
    write_noise(Path("take.wav"), 0, 3)
    Path("take.txt").write_text(line + "\n")
    assert [(row.text, row.span) for row in layouts.read_rows(Path("take.wav"), "en", [])] == [("Yes, go.", (0.5, 2))]


def test_stray_zero_byte_is_not_taken_for_utf_16():
    Path("a.txt").write_bytes(b"Send it now.\0\nCall me tonight.\n\n")
    with pytest.raises(InputError, match="encoding"):
        text.read_text(Path("a.txt"))
