"""Reading scripts, archives, `eval`, subtitles, and the walk-through of the docs."""

import io
import itertools
import json
import re
import shlex
import zipfile
from pathlib import Path

import pysubs2
import pytest
import soundfile
from helpers import ROOT, read_results, run_cli, synthesize_tones, write_recordings
from hypothesis import given
from hypothesis import strategies as st

from hometune import subtitles
from hometune.common import InputError
from hometune.data import archives, audio, name_dataset
from hometune.data.names import Name
from hometune.data.splits import assign_phrases
from hometune.recorder import plan
from hometune.transcription import Segment


@pytest.mark.parametrize(("language", "name"), [("en", "Zorvane"), ("ru", "Кельмора")])
def test_speakers_read_every_kind_and_share_no_template(language, name):
    plans = plan.plan_names([Name(name)], language, 4)
    templates = assign_phrases([prompt.text for prompts in plans for prompt in prompts], [name])
    sets = [{templates[prompt.text] for prompt in prompts} for prompts in plans]
    assert sum(map(len, sets)) == len(set.union(*sets))
    assert all({p.kind for p in prompts} == {"name", "hard negative", "number", "general"} for prompts in plans)


def test_record_never_replaces_another_file(capsys):
    Path("mine.html").write_text("keep me")
    assert run_cli("record", "--phrases", "mine.html", "--no-serve", "--out", "mine.html") == 2
    assert Path("mine.html").read_text() == "keep me" and "not a recording page" in capsys.readouterr().err


def test_archive_stays_in_the_cache_and_within_its_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMETUNE_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../../../escaped.txt", "x" * 9999)
        archive.writestr(str(tmp_path / "absolute.txt"), "x")
    directory = archives.unpack_archive(Path("a.zip"))
    assert [path.is_relative_to(directory) for path in tmp_path.rglob("*.txt")] == [True, True]
    Path("cut.zip").write_bytes(Path("a.zip").read_bytes()[:90])
    with pytest.raises(InputError, match="damaged"):
        archives.unpack_archive(Path("cut.zip"))
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 5000)
    with pytest.raises(InputError, match="exceeds the limit"):
        archives.unpack_archive(Path("a.zip"))


@given(st.lists(st.sampled_from(["Hi", "<i>", "{\\an8}", "-->", "\n\n", "&amp;", "\\N", "1"]), max_size=6))
def test_subtitles_parse_and_keep_their_text(parts):
    segments = [("", Segment(0.5, 3661.25, "A " + " ".join(parts))), ("", Segment(3661.25, 3662, "B"))]
    expected = " ".join(segments[0][1].text.split())
    srt, vtt, as_json = ("".join(subtitles.FORMATTERS[name](iter(segments))) for name in ("srt", "vtt", "json"))
    for text in (srt, vtt):
        assert [(e.start, e.end) for e in pysubs2.SSAFile.from_string(text)] == [(500, 3661250), (3661250, 3662000)]
    assert pysubs2.SSAFile.from_string(srt)[0].text.replace("\u2060", "") == expected
    assert "<" not in vtt and json.loads(as_json)[0]["text"] == expected


def test_subtitle_cues_start_with_their_speech(speech_clips, capsys):
    first, second = (clip.load() for clip in speech_clips)
    soundfile.write("a.wav", audio.concatenate([audio.make_silence(3), first, audio.make_silence(4), second]), 16_000)
    assert run_cli("12c", "--use", "openai/whisper-tiny.en", "a.wav", "--format", "srt") == 0
    cues = pysubs2.SSAFile.from_string(capsys.readouterr().out)
    assert [cue.start / 1000 for cue in cues] == pytest.approx([3, 7 + speech_clips[0].seconds], abs=0.5)
    assert all(cue.end <= following.start for cue, following in itertools.pairwise(cues))


def write_archives(page):
    """Record a few prompts of each kind per script, as the page would."""
    data = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text(encoding="utf-8"))[1])
    for index, script in enumerate(data["scripts"]):
        (directory := Path("test" if index < 2 else "train")).mkdir(exist_ok=True)
        prompts = [p for kind in ("name", "general") for p in [p for p in script["prompts"] if p["kind"] == kind][:4]]
        with zipfile.ZipFile(directory / f"{index}.zip", "w") as archive, io.StringIO() as manifest:
            for number, prompt in enumerate(prompts):
                archive.writestr(f"{number}.wav", audio.encode_wav(synthesize_tones(prompt["text"], index)))
                row = {"file_name": f"{number}.wav", "text": prompt["text"], "kind": prompt["kind"]}
                print(json.dumps(row | {"speaker": f"speaker {index}"}), file=manifest)
            archive.writestr("metadata.jsonl", manifest.getvalue())


def test_walkthrough_installs_version_2_and_eval_reproduces_a_run(tiny_whisper_directory, stub_tts, monkeypatch):
    monkeypatch.setattr(name_dataset, "count_clips", lambda *_: [(4, 2, 2), (1, 1, 1), (1, 1, 1)])
    Path("names.txt").write_text("Zorvane\nKelmora\n")
    extra_flags = {"record": ["--no-serve"], "publish": ["--force"], "install": ["--yes"]}
    extra_flags["12c"] = ["--model", tiny_whisper_directory, "--quick", "--steps", 2]
    for line in re.findall(r"(?m)^\./run (.*)", (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")):
        arguments = shlex.split(line)
        assert run_cli(*arguments, *(flag for word in arguments[:2] for flag in extra_flags.get(word, []))) == 0, line
        for page in Path().glob("recorder-*.html") if arguments[0] == "record" else ():
            write_archives(page)
    assert json.loads(Path("app/current/release.json").read_text())["version"] == 2
    assert not any("report" in path.name for path in Path("site").rglob("*"))

    flags = ["--names", "names.txt", "--test-data", "test", "--out", "again"]
    assert run_cli("eval", tiny_whisper_directory, "v1", *flags) == 0
    for expected, actual in zip(
        *([t for t in read_results(d)["tables"] if "test rec" in t["title"].lower()][:2] for d in ("v1", "again")),
        strict=True,
    ):
        assert [row[1:] for row in actual["rows"]] == [expected["rows"][index][1:] for index in (0, -1)]
    assert run_cli("eval", "v1", "v2", "--test-data", "train", "--out", "leak") == 0
    assert any("was trained on" in reason for reason in read_results("leak")["verdict"]["reasons"])


def test_eval_compares_whisper_with_parakeet(tiny_whisper_directory, tiny_parakeet_directory):
    flags = ["--test-data", write_recordings(Path("test"), "ab", 2), "--out", "run"]
    assert run_cli("eval", tiny_whisper_directory, tiny_parakeet_directory, *flags) == 0
    assert [row[0] for row in read_results("run")["tables"][0]["rows"]] == ["tiny-whisper", "tiny-parakeet"]
    assert read_results("run")["verdict"]["decision"] != "ship" and Path("run/report.html").exists()
