"""The recording page and report.html, in headless Chromium with a fake microphone."""

import contextlib
import json
import shutil
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import make_clip, read_results, run_cli
from playwright.sync_api import expect, sync_playwright

from hometune.evaluation import html_report
from hometune.recorder import command

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed, so the browser tests are skipped")
MARKUP = "<img src=x onerror=alert(1)></script>"


@contextlib.contextmanager
def open_page(url, waveform=None, is_permitted=True):
    flags = ["--disable-background-networking", "--use-fake-device-for-media-stream"]
    flags += ["--use-fake-ui-for-media-stream" if is_permitted else "--deny-permission-prompts"]
    if waveform is not None:
        soundfile.write("microphone.wav", waveform, 16_000)
        flags += [f"--use-file-for-fake-audio-capture={Path('microphone.wav').resolve()}"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
        page, problems = browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith((url, "blob:", "data:")) or problems.append(r.url))
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not problems


@pytest.fixture
def page_path(monkeypatch):
    monkeypatch.setattr(command.plan, "plan_shared_prompts", lambda *_: [[]])
    Path("phrases.txt").write_text("Open it.\nYes <b>go</b>.\nNot now.\n")
    assert run_cli("record", "--phrases", "phrases.txt", "--speakers", 1, "--no-serve", "--out", "page.html") == 0
    return Path("page.html").resolve()


def start_session(page):
    """By keyboard alone."""
    page.fill("#name", "Zoë")
    for key in ("Tab", "Tab", "Space", "Tab", "Enter"):
        page.keyboard.press(key)


def record_take(page, key="Space"):
    expect(page.locator("#session")).to_be_visible()
    page.keyboard.press(key)
    page.wait_for_function("() => state.blocks.length * 2048 > state.audioContext.sampleRate")
    page.keyboard.press("Space")
    expect(page.locator("#record span")).to_have_text("Record")


def test_takes_survive_a_reload_and_the_archive_is_evaluated(page_path, speech_clips, tiny_whisper_directory, capsys):
    with command.create_server(page_path.read_bytes(), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with open_page(f"http://127.0.0.1:{server.server_port}/", speech_clips[0].load()) as page:
            start_session(page)
            record_take(page)
            page.reload()
            start_session(page)
            expect(page.locator("#position")).to_contain_text("2 / 3 · 1 recorded")
            record_take(page)
            first_take = page.evaluate("[...state.takes.get(1)]")
            record_take(page, "KeyR")
            expect(page.locator("#position")).to_contain_text("3 / 3 · 2 recorded")
            with page.expect_download() as download:
                page.keyboard.press("KeyS")
            download.value.save_as("archives/a.zip")
        server.shutdown()
    with zipfile.ZipFile("archives/a.zip") as archive:
        assert archive.testzip() is None and archive.read("2.wav") != bytes(first_take)
        assert json.loads(archive.read("consent.json"))["speaker"] == "Zoë"
    assert run_cli("12c", "--model", tiny_whisper_directory, "--test-data", "archives", "--check") == 0
    assert "zoë" in capsys.readouterr().out.lower()
    assert run_cli("eval", tiny_whisper_directory, "--test-data", "archives/a.zip", "--out", "run") == 0
    assert "2 clips" in read_results("run")["tables"][0]["notes"][0]


@pytest.mark.parametrize(("amplitude", "message"), [(0, "silent"), (9, "clipped")])
def test_unusable_take_is_refused_at_once_in_a_local_file(page_path, amplitude, message):
    with open_page(page_path.as_uri(), (amplitude * np.sin(np.arange(32_000) / 20)).clip(-1, 1)) as page:
        start_session(page)
        record_take(page)
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#position")).to_contain_text("0 recorded")


def test_refused_microphone_is_explained(page_path):
    with open_page(page_path.as_uri(), is_permitted=False) as page:
        start_session(page)
        expect(page.locator("#error")).to_contain_text("refused the microphone")


def test_report_of_10000_clips_filters_plays_and_keeps_text_as_text(monkeypatch):
    monkeypatch.setattr(html_report, "MAX_EMBEDDED_SECONDS", 2)
    clips = [html_report.ClipResult("test", make_clip("a b", n), "a b", "a b", "a b") for n in range(9_998)]
    clips += [clips[0]._replace(hypothesis=MARKUP), clips[1]._replace(hypothesis="a x", baseline="y x")]
    results = {"command": MARKUP, "verdict": {"decision": "ship", "reasons": [MARKUP]}, "notes": [], "tables": []}
    html_report.write_report(Path(), results, clips)
    with open_page(Path("report.html").resolve().as_uri()) as page:
        expect(page.locator("article")).to_have_count(50)
        expect(page.locator("article").first).to_contain_text(MARKUP)
        assert not page.locator("img").count()
        page.check("#worse")
        expect(page.locator("#count")).to_have_text("1 of 10000 clips")
        assert page.locator("audio").evaluate("async (audio) => (await audio.play(), audio.duration)") > 0.9
