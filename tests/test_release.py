import functools
import http.server
import io
import json
import sys
import threading
from pathlib import Path

import httpx2
import pytest
from helpers import run_cli

from hometune import release
from hometune.common import InputError


def write_run(name, decision="ship", script="12c_whisper_names"):
    Path(name, "model").mkdir(parents=True)
    Path(name, "model", "model.safetensors").write_bytes(name.encode() * 1000)
    for private_name in ("transcripts.csv", "model/notes.txt"):
        Path(name, private_name).write_text("private")
    results = {
        "format": 1,
        "script": script,
        "command": "hometune 12c --data private",
        "base": {"model": "openai/whisper-tiny.en", "licence": "Apache-2.0"},
        "verdict": {"decision": decision, "reasons": ["private"]},
        "headline": {"test_wer": 4.5, "false_alarms_per_hour": 7},
    }
    Path(name, "results.json").write_text(json.dumps(results))
    return name


class Handler(http.server.SimpleHTTPRequestHandler):
    truncates = False

    def do_GET(self):
        if "urllib" in self.headers["User-Agent"]:  # as Cloudflare does
            return self.send_error(403)
        if not self.path.startswith("/moved/"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/moved"))
        self.end_headers()

    def copyfile(self, source, output):
        output.write(source.read(100 if self.truncates and self.path.endswith("safetensors") else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path):
    """Two published versions on a loopback server, with the first installed in app/."""
    for name in ("one", "two"):
        assert run_cli("release", "publish", write_run(name), "site") == 0
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert run_cli("release", "install", f"{address}/moved", "app", "--version", 1, "--yes") == 0
        yield address
        server.shutdown()


def read_installed():
    return Path("app/current/model.safetensors").read_text()[:3]


def type_answer(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(text))


def test_upgrade_repair_and_downgrade(url, monkeypatch, capsys):
    type_answer(monkeypatch, "y\n")
    assert run_cli("release", "install", url, "app") == 0
    output = capsys.readouterr().out
    assert read_installed() == "two"
    assert "4.5%" in output and "7.0" in output and "7.0%" not in output
    Path("app/current/model.safetensors").write_text("bad")
    for number, expected in [(2, "two"), (1, "one")]:
        assert run_cli("release", "install", "site", "app", "--version", number, "--yes") == 0
        assert read_installed() == expected


@pytest.mark.parametrize(
    ("fault", "exit_code", "message"),
    [
        ("truncation", 2, "Nothing was changed"),
        ("checksum", 2, "checksum"),
        ("file name", 2, "plain file names"),
        ("declined", 0, "Nothing"),
        ("no terminal", 2, "--yes"),
    ],
)
def test_failed_or_declined_install_changes_nothing(url, monkeypatch, capsys, fault, exit_code, message):
    index, weights = Path("site/index.json"), Path("site/2/model.safetensors")
    monkeypatch.setattr(Handler, "truncates", fault == "truncation")
    if fault == "checksum":
        weights.unlink()
        weights.write_bytes(b"owt" * 1000)
    if fault == "file name":
        index.write_text(index.read_text().replace("model.safetensors", "../../escaped"))
    if fault != "no terminal":
        type_answer(monkeypatch, "no\n" if fault == "declined" else "y\n")
    paths = sorted(Path().rglob("*"))
    assert run_cli("release", "install", url, "app") == exit_code
    assert message in capsys.readouterr().err
    assert (read_installed(), sorted(Path().rglob("*"))) == ("one", paths)


def test_install_leaves_the_users_files_and_links_alone(url):
    Path("app/backup.20260101.partial").write_text("mine")
    assert run_cli("release", "install", url, "app", "--yes") == 0
    assert Path("app/backup.20260101.partial").exists()
    for target in ("../one", "missing"):
        Path("app/current").unlink()
        Path("app/current").symlink_to(target)
        assert run_cli("release", "install", url, "app", "--yes") == 2
        assert str(Path("app/current").readlink()) == target


def test_site_and_installation_hold_one_kind_of_model(url, capsys):
    run = write_run("three", script="13_parakeet_finetune")
    assert run_cli("release", "publish", run, "site") == 2
    assert run_cli("release", "publish", run, "other") == 0
    assert run_cli("release", "install", "other", "app", "--yes") == 2
    assert capsys.readouterr().err.count("holds models of 12c_whisper_names") == 2


def test_release_holds_nothing_private(tmp_path, url):
    published = b"".join(path.read_bytes() for path in Path("site").rglob("*") if path.is_file())
    assert b"Apache-2.0" in published
    assert b"private" not in published and str(tmp_path).encode() not in published


def test_publish_needs_a_ship_verdict_or_force():
    run = write_run("run", "not enough evidence")
    assert run_cli("release", "publish", run, "site") == 2
    assert not Path("site").exists()
    assert [run_cli("release", "publish", run, "site", "--force") for _ in range(2)] == [0, 0]
    assert [version.verdict for version in release.read_index("site")] == ["not enough evidence"]


@pytest.mark.parametrize(
    ("address", "original"),
    [
        ("http://models.example", "http://localhost"),
        ("http://localhost.example", "http://localhost"),
        ("ftp://localhost", "ftp://localhost"),
        ("http://localhost", "https://models.example"),
    ],
)
def test_plain_http_is_refused_off_loopback_and_after_https(address, original):
    with pytest.raises(InputError, match="use https"):
        release.check_url(httpx2.URL(address), httpx2.URL(original))
