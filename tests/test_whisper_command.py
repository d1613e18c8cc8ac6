"""`hometune 12c` end to end, on small inputs. results/ holds the full runs."""

import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import soundfile
import torch
from helpers import (
    PIPER_VOICE,
    ROOT,
    install_tts_stub,
    read_results,
    run_cli,
    run_doc_example,
    write_noise,
    write_recordings,
)

from hometune import common
from hometune.data import name_dataset

CHILD_PROGRAM = f"""
import sys; sys.path[:0] = [{str(ROOT)!r}, {str(ROOT / "tests")!r}]
import helpers, pytest, test_whisper_command, hometune.checkpoints
hometune.checkpoints.INTERVAL_SECONDS = 0
test_whisper_command.shrink_dataset(pytest.MonkeyPatch())
helpers.install_tts_stub(pytest.MonkeyPatch())
sys.exit(helpers.run_cli("12c", *sys.argv[1:]))
"""


def shrink_dataset(monkeypatch):
    monkeypatch.setattr(name_dataset, "count_clips", lambda name_count, _: [(1, min(name_count, 2), 2)] * 3)


@pytest.fixture(autouse=True)
def small_dataset(monkeypatch):
    shrink_dataset(monkeypatch)


def test_names_are_learned_and_load_in_stock_libraries(tmp_path, capsys, monkeypatch):
    from peft import PeftModel
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    monkeypatch.setattr(name_dataset, "select_voices", lambda *_: common.Splits(*[[PIPER_VOICE]] * 3))
    Path("names.txt").write_text("Zorvane\nKelmora\n")
    assert run_cli("12c", "--names", "names.txt", "--check") == 0
    assert len(list(tmp_path.rglob("name_clips/*.wav"))) == 2
    assert run_cli("12c", "--names", "names.txt", "--quick", "--steps", 20) == 0
    (directory,) = tmp_path.glob("results/runs/12c_whisper_names-*")
    results = read_results(directory)
    assert set(results["headline"]) == {"name_recall", "false_names", "everyday_wer"}
    assert results["verdict"]["decision"] != "ship" and results["base"]["licence"] == "apache-2.0"
    assert "Zorvane" not in (directory / "model" / "README.md").read_text()

    waveform = common.synthesize_speech("We reached Zorvane just before dark.", PIPER_VOICE)
    soundfile.write("a.wav", waveform, 16000)
    capsys.readouterr()
    assert run_cli("12c", "--use", "latest", "a.wav") == 0
    text = capsys.readouterr().out.strip()
    assert "Zorvane" in text
    run_doc_example("whisper.md", "pipeline", directory)
    processor = AutoProcessor.from_pretrained(directory / "model")
    mel = processor(waveform, sampling_rate=16000, return_tensors="pt").input_features
    merged, base = map(WhisperForConditionalGeneration.from_pretrained, (directory / "model", "openai/whisper-tiny.en"))
    for model in (merged, PeftModel.from_pretrained(base, directory / "adapter", torch_device="cpu")):
        assert processor.batch_decode(model.generate(input_features=mel), skip_special_tokens=True)[0].strip() == text


def test_few_speakers_with_every_baseline(tmp_path, tiny_whisper_directory, stub_tts):
    manifest = write_recordings(tmp_path / "data", "ab") / "metadata.csv"
    manifest.write_text(manifest.read_text().lower().replace(",red", ",=red"))
    assert (
        run_cli(
            "12c",
            "--data",
            manifest,
            "--model",
            tiny_whisper_directory,
            "--quick",
            "--compare",
            "--steps",
            2,
            "--out",
            "run",
        )
        == 0
    )
    notes = " ".join(read_results("run")["notes"])
    assert "2 separate models" in notes and "lacked capitals" in notes
    with open("run/transcripts.csv", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["set"] == "test recordings"]
    assert (len(rows), rows[0]["reference"], "full decoder" in rows[0]) == (12, "'=red red.", True)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in Path("run/model").iterdir())


def test_killed_run_resumes_to_the_same_weights(tmp_path, tiny_whisper_directory, monkeypatch):
    install_tts_stub(monkeypatch)
    flags = ["--data", write_recordings(tmp_path / "data", "abcdef"), "--model", tiny_whisper_directory]
    flags += ["--quick", "--steps", "40", "--device", "cpu", "--out"]
    assert run_cli("12c", *flags, "uninterrupted") == 0
    setup = f"import torch; torch.backends.mkldnn.enabled = {torch.backends.mkldnn.enabled}\n"  # for --as-macos
    child = subprocess.Popen([sys.executable, "-c", setup + CHILD_PROGRAM, *flags, "resumed"])
    while not (checkpoints := list(tmp_path.glob("resumed/checkpoints/*/*.safetensors"))) and child.poll() is None:
        time.sleep(0.01)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    assert 0 < safetensors.torch.load_file(checkpoints[0])["step"] < 40
    assert run_cli("12c", *flags, "resumed") == 0
    expected, actual = (
        safetensors.torch.load_file(f"{run}/model/model.safetensors") for run in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not list(Path("resumed").glob("*.partial"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["12c", "--names", "none.txt"], "no such file"),
        (["12c", "--data", "."], "a.txt beside it"),
        (["12c", "--use", "latest", "a.wav"], "no finished run"),
        (["12c", "--model", "."], "lacks config.json"),
        (["12c", "--language", "xx", "--model", "openai/whisper-tiny"], "no language 'xx'"),
        (["13", "--language", "xx", "--check"], "no language 'xx'"),
    ],
)
def test_bad_input_gets_one_message_and_no_run_directory(capsys, flags, message):
    write_noise(Path("a.wav"), 0)
    assert run_cli(*flags) == 2
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


def test_offline_run_names_the_missing_model(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "PYTHONPATH": str(ROOT)}
    process = subprocess.run([sys.executable, "-m", "hometune", "12c"], env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: Cannot get the model openai/whisper-tiny.en")
