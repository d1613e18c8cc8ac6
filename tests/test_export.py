"""Whisper's exports use the real tiny.en. Parakeet's use a tiny random model, whose outputs are compared."""

import dataclasses
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, make_clip, run_cli, run_doc_example, write_noise, write_recordings

from hometune import recipes
from hometune.config import AudioConfig
from hometune.data import audio, recordings
from hometune.evaluation import parity_set
from hometune.parakeet import export as parakeet_export
from hometune.parakeet import mlx_export
from hometune.whisper import export as whisper_export
from hometune.whisper.encoder import script


@pytest.fixture(scope="module")
def whisper_run(tmp_path_factory, whisper, speech_clips):
    directory = tmp_path_factory.mktemp("run")
    results = {"format": 1, "script": recipes.WHISPER, "verdict": {"decision": "ship"}, "headline": {}}
    (directory / "results.json").write_text(json.dumps(results | {"base": {"model": "tiny.en", "licence": "mit"}}))
    parity_set.write_parity_set(directory, speech_clips)
    student = script.make_student(whisper.model, whisper.tokenizer, [make_clip("5 mg/day (C#)")])
    script.save_model(student, whisper.processor, directory / "model")
    return directory


@pytest.mark.parametrize("export_format", ["ct2", "ggml", "mlx"])
def test_whisper_export_transcribes_like_pytorch(whisper_run, speech_clips, export_format, capsys):
    assert run_cli("export", whisper_run, "--to", export_format) == 0
    assert "2 of the 2 transcripts have the same words" in capsys.readouterr().out
    Path("clip.wav").write_bytes(audio.encode_wav(speech_clips[1].load()))
    run_doc_example("shipping.md", f"exports/{export_format}", whisper_run)
    assert "out of milk" in capsys.readouterr().out


def test_faster_whisper_does_not_suppress_trained_symbols(whisper_run, whisper):
    import faster_whisper.tokenizer
    import tokenizers

    assert run_cli("export", whisper_run, "--to", "ct2", "--out", "ct2") == 0
    tokenizer = faster_whisper.tokenizer.Tokenizer(tokenizers.Tokenizer.from_file("ct2/tokenizer.json"), False)
    tokens = script.tokenize_text(whisper.tokenizer, "5 mg/day (C#)")
    assert tokenizer.encode(" 5 mg/day (C#)") == tokens
    assert not set(tokens) & {
        *tokenizer.non_speech_tokens,
        *json.loads(Path("ct2/config.json").read_text())["suppress_ids"],
    }
    assert whisper.tokenizer.convert_tokens_to_ids("@") in tokenizer.non_speech_tokens


def test_export_that_disagrees_fails_and_leaves_nothing(whisper_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(whisper_export, "load_ggml", lambda *_: lambda waveform: "")
    assert run_cli("export", whisper_run, "--to", "ggml", "--out", "out") == 2
    assert "The export failed" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_invalid_export_requests_are_refused_with_the_reason(whisper_run, monkeypatch, capsys):
    Path("mine.txt").write_text("keep me")
    cases = {"onnx": "one of: ct2, ggml, mlx", "ct2 --int8": "--int8 is for", "ct2 --out .": "already holds files"}
    for flags, reason in cases.items():
        assert run_cli("export", whisper_run, "--to", *flags.split()) == 2
        assert reason in capsys.readouterr().err
    assert Path("mine.txt").read_text() == "keep me"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert run_cli("export", whisper_run, "--to", "ct2") == 2
    assert "pip install faster-whisper" in capsys.readouterr().err


def assert_encoder_matches(path, directory, tolerance):
    from transformers import ParakeetForTDT

    torch.manual_seed(0)
    mel, lengths = torch.randn(3, 128, 77), torch.tensor([77, 40, 9])
    outputs, frame_counts = onnxruntime.InferenceSession(path).run(
        None, {"audio_signal": mel.numpy(), "length": lengths.numpy()}
    )
    stock = ParakeetForTDT.from_pretrained(directory).get_audio_features(mel.mT, torch.arange(77) < lengths[:, None])
    assert frame_counts.tolist() == stock.attention_mask.sum(1).tolist()
    for actual, expected, count in zip(outputs, stock.pooler_output.detach().numpy(), frame_counts, strict=True):
        assert np.linalg.norm(actual.T[:count] - expected[:count]) < tolerance * np.linalg.norm(expected[:count])


def test_onnx_export_matches_pytorch_and_holds_no_local_path(parakeet, tiny_parakeet_directory):
    (directory := Path("exports/onnx")).mkdir(parents=True)
    parakeet_export.write_onnx(parakeet, directory)
    assert_encoder_matches(directory / "encoder-model.onnx", tiny_parakeet_directory, 1e-3)
    clip = make_clip(seconds=0.9)
    expected, actual = parakeet.transcribe([clip])[clip], parakeet_export.load_onnx(parakeet, directory)(clip.load())
    assert expected and actual.replace(" ", "") == expected.replace(" ", "")
    for path in directory.iterdir():
        assert str(ROOT).encode() not in path.read_bytes() and sys.prefix.encode() not in path.read_bytes()
    write_noise(Path("clip.wav"), 0)
    run_doc_example("shipping.md", "exports/onnx", ".")


def test_quantized_sherpa_export_matches_pytorch(parakeet, tiny_parakeet_directory):
    """sherpa-onnx computes slightly different features, so the joint network here depends on the predictor only."""
    (directory := Path("exports/sherpa")).mkdir(parents=True)
    changed = {"joint.head.bias": parakeet.model.joint.head.bias.index_fill(0, torch.tensor([8192 + 2]), 99)}
    changed["decoder.decoder_projector.weight"] = 1e4 * parakeet.model.decoder.decoder_projector.weight
    changed["decoder.lstm.bias_ih_l0"] = torch.linspace(-1, 1, 64)
    changed["joint.head.weight"] = parakeet.model.joint.head.weight.index_fill(0, torch.arange(8193, 8198), 0)
    tuned = dataclasses.replace(parakeet.replace_weights(changed, 0), name="model")
    tuned.save(Path("model"))
    parakeet_export.write_sherpa(tuned, directory, int8=True)
    assert {path.name for path in directory.iterdir()} == {
        "encoder.int8.onnx",
        "decoder.onnx",
        "joiner.onnx",
        "tokens.txt",
    }
    assert_encoder_matches(directory / "encoder.int8.onnx", tiny_parakeet_directory, 0.3)
    clip = make_clip(seconds=2)
    expected, actual = tuned.transcribe([clip])[clip], parakeet_export.load_sherpa(tuned, directory, True)(clip.load())
    assert len(expected) > 30 and actual.replace(" ", "")[:25] == expected.replace(" ", "")[:25]
    (directory / "encoder.int8.onnx").rename(directory / "encoder.onnx")
    write_noise(Path("clip.wav"), 0)
    run_doc_example("shipping.md", "exports/sherpa", ".")


def test_mlx_export_matches_pytorch(parakeet):
    import mlx.core
    import parakeet_mlx

    (directory := Path("mlx")).mkdir()
    mlx_export.write_mlx(parakeet, directory)
    clip, model = make_clip(seconds=0.9), parakeet_mlx.from_pretrained(str(directory.resolve()), dtype=mlx.core.float32)
    mel = parakeet.processor(clip.load(), sampling_rate=16_000).input_features[:, :90]
    expected = parakeet.transcribe([clip])[clip]
    assert expected and model.generate(mlx.core.array(mel.numpy()))[0].text.replace(" ", "") == expected.replace(
        " ", ""
    )
    assert mlx_export.load_mlx(parakeet, directory)(clip.load())


def test_export_is_published_without_foreign_files_and_apart_from_other_formats(whisper_run, capsys):
    assert run_cli("release", "publish", whisper_run, "site", "--export", "onnx") == 2
    assert "has no export 'onnx'" in capsys.readouterr().err
    assert run_cli("export", whisper_run, "--to", "ct2") == 0
    exported = {path.name for path in (whisper_run / "exports/ct2").iterdir()}
    (whisper_run / "exports/ct2/notes.txt").write_text("private")
    assert run_cli("release", "publish", whisper_run, "site", "--export", "ct2") == 0
    assert run_cli("release", "install", "site", "app", "--yes") == 0
    assert {path.name for path in Path("app/current").iterdir()} == exported | {"release.json"}
    assert run_cli("release", "publish", whisper_run, "site") == 2
    assert "models of 12c_whisper_names ct2" in capsys.readouterr().err


def test_parity_set_is_recreated_or_replaced(tmp_path, stub_tts, capsys):
    config = AudioConfig(test_data=(write_recordings(tmp_path / "test", "ab"),))
    clips = recordings.read_recordings(config, recordings.Constraints(30)).test
    parity_set.write_parity_set(tmp_path, clips)
    assert [(c.text, c.key) for c in parity_set.read_parity_set(tmp_path, "en")] == [(c.text, c.key) for c in clips]
    shutil.rmtree("test")
    assert all(clip.synthetic for clip in parity_set.read_parity_set(tmp_path, "en"))
    Path(parity_set.FILE_NAME).unlink()  # as in a run of version 0.1
    assert all(clip.synthetic for clip in parity_set.read_parity_set(tmp_path, "en"))
    assert "not on this machine" in capsys.readouterr().err
