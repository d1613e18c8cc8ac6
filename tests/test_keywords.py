import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import scipy.special
import soundfile
import torch
from helpers import ROOT, make_clip, make_noise, read_results, run_cli, run_doc_example, synthesize_tones, write_noise
from hypothesis import given
from hypothesis import strategies as st

from hometune import common
from hometune.common import InputError
from hometune.data import audio
from hometune.data.splits import Recordings
from hometune.keywords import dataset, export, keyword_listener, listen, report, vocabulary, windows
from hometune.keywords.keyword_listener import Spotter
from hometune.keywords.windows import script


@pytest.fixture(autouse=True)
def small_dataset(monkeypatch, stub_tts):
    monkeypatch.setattr(dataset, "count_clips", lambda *_: [(16, 24, 3, 6), (0, 0, 0, 0), (3, 4, 1, 0)])
    monkeypatch.setattr(dataset, "NEIGHBOR_SEARCH_COUNT", 2000)


def test_log_mel_equals_whispers_features(whisper):
    waveform = make_noise(0) * np.hanning(16_000).astype(np.float32)
    waveform -= waveform.mean()
    waveform *= 0.5 / np.abs(waveform).max()
    expected = whisper.processor.feature_extractor(
        waveform, sampling_rate=16_000, max_length=16_000, return_tensors="pt"
    )
    torch.testing.assert_close(
        script.LogMel(80)(torch.from_numpy(waveform)[None] * 0.1), expected.input_features, atol=2e-3, rtol=0
    )


def test_cnn_and_head_have_about_24000_parameters():
    for model in (script.KeywordCNN(12), script.Head(384, 12)):
        assert 22_000 < sum(parameter.numel() for parameter in model.parameters()) < 26_000


def test_onnx_matches_pytorch_and_opens_with_the_metadata_of_version_0_4(whisper):
    model = torch.nn.Sequential(
        script.FrozenEncoder(whisper.model.model.encoder), script.Head(384, 3), torch.nn.Softmax(-1)
    ).eval()
    export.write_model(model, 16_000, Path("model.onnx"))
    batch = np.stack([make_noise(1), make_noise(2), make_noise(3) * 0])
    actual = onnxruntime.InferenceSession("model.onnx").run(None, {"samples": batch})[0]
    np.testing.assert_allclose(actual, model(torch.from_numpy(batch)).detach(), atol=1e-4)
    export.onnx_export.set_metadata(
        Path("model.onnx"), {"labels": '["go", "_unknown_", "_silence_"]', "threshold": "0.01"}
    )
    assert {event.word for event in Spotter("model.onnx").listen([make_noise(1)])} == {"go"}


@given(st.lists(st.integers(0, 30_000), max_size=6), st.integers(0, 30_000), st.sampled_from([16_000, 48_000]))
def test_windows_do_not_depend_on_block_sizes(cuts, length, window_samples):
    waveform = np.arange(1, length + 1, dtype=np.float32)
    expected, actual = (
        list(keyword_listener.iterate_windows(blocks, window_samples))
        for blocks in ([waveform], np.split(waveform, sorted(cuts)))
    )
    assert np.array_equal(expected, actual)
    assert set(waveform[[0, -1]] if length else []) <= set(np.concatenate(expected))


@given(st.lists(st.integers(-32768, 32767), max_size=20), st.integers(1, 7))
def test_pcm_may_arrive_in_any_chunks(values, chunk_size):
    data = io.BytesIO(np.array(values, "<i2").tobytes())
    waveform = audio.concatenate(
        keyword_listener.read_pcm_blocks(SimpleNamespace(read1=lambda _: data.read(chunk_size)))
    )
    assert waveform.dtype == np.float32 and (waveform * 32768).tolist() == values


def create_stub_spotter(words, wake_phrase=None):
    spotter = Spotter.__new__(Spotter)
    vars(spotter).update(
        words=words,
        wake_phrase=wake_phrase,
        word_thresholds=[0.6] * len(words),
        threshold_override=None,
        window_samples=16_000,
        first_stage=None,
    )
    return spotter


def detect_in_script(text, wake_phrase=None, candidates=None):
    """Each character of `text` is the model's answer for one window: a word, or "." for none."""
    spotter, text = create_stub_spotter(list("abc"), wake_phrase), f"..{text}......"
    spotter.predict = lambda window: np.array([text[int(window[-1])] == word for word in "abc"], np.float32)
    spotter.is_candidate = lambda window: candidates is None or int(window[-1]) - 2 in candidates
    hops = [
        np.append(make_noise(index, 0.2)[1:] * np.linspace(0, 1, 3199), index - 1) for index in range(len(text) - 3)
    ]
    return "".join(event.word for event in spotter.listen(hops))


@pytest.mark.parametrize(("text", "expected"), [("a", ""), ("aaaaa", "a"), ("aaa..aa", "aa"), ("aaabb", "ab")])
def test_detection_needs_two_consecutive_windows_and_fires_once(text, expected):
    assert detect_in_script(text) == expected


def test_word_fires_once_while_it_stays_in_a_long_window():
    spotter = create_stub_spotter(["go"])
    spotter.window_samples = 28_800
    assert len(list(spotter.detect_keywords(np.ones((8, 1))))) == 1


@pytest.mark.parametrize("candidate", [0, 1])
def test_first_stage_needs_to_pass_only_one_window(candidate):
    assert detect_in_script("aa", candidates={candidate}) == "a"
    assert detect_in_script("aa", candidates=set()) == ""


@pytest.mark.parametrize(
    ("text", "expected"), [("bb..cc", ""), ("aabb", "b"), ("aa......bb...cc", "bc"), ("aa" + "." * 30 + "bb", "")]
)
def test_commands_count_only_after_the_wake_phrase(text, expected):
    assert detect_in_script(text, wake_phrase="a") == expected


def test_steady_noise_is_skipped_and_speech_in_it_is_not(speech_clips):
    noise, speech = make_noise(0) / 3, speech_clips[0].load()[:16_000]
    assert keyword_listener.is_stationary(noise) and keyword_listener.is_stationary(noise * 0)
    assert not keyword_listener.is_stationary(noise + speech) and not keyword_listener.is_stationary(speech / 100)


@pytest.mark.parametrize("scale", [0.5, 0.6])
def test_threshold_gives_the_target_false_alarm_rate(scale):
    """1,200 peaks per hour with an exponential tail, of which ten minutes are seen."""
    samples = scipy.special.expit(np.random.default_rng(0).exponential(scale, (200, 200)) - 3.6)
    threshold = np.median([export.select_threshold(peaks, 1 / 6) for peaks in samples])
    rate = 1200 * np.exp(-(scipy.special.logit(threshold) + 3.6) / scale)
    assert rate == pytest.approx(export.TARGET_FALSE_ALARMS_PER_HOUR, rel=0.4)
    assert export.select_threshold(np.zeros(3), 0.01) == export.MIN_THRESHOLD


def test_words_are_parsed_as_people_type_them():
    assert vocabulary.parse_words([" Yes, no ;lights  on,,", "yes,"], "en") == ["Yes", "no", "lights on"]
    cases = {
        "": "0 words",
        "a,?!": r"'\?!'",
        "да": "--language ru",
        "_silence_": "not a word",
        ",".join(map(str, range(51))): "51 words",
    }
    for text, reason in cases.items():
        with pytest.raises(InputError, match=reason):
            vocabulary.parse_words([text], "en")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--words", "go,please turn all of the kitchen lights off right now"], "right now' takes"),
        (["--words", "go,write,right"], "'write' and 'right'"),
        (["--words", "go", "--reject", "Go"], "sound the same"),
        (["--wake", "jarvis"], "needs --words"),
        (["--words", "go", "--background", "missing"], "no audio files"),
        (["--mic"], "go with --use"),
    ],
)
def test_bad_keyword_flags_are_refused(flags, message, capsys):
    assert run_cli("12b", *flags, "--check") == 2
    assert message in capsys.readouterr().err


def test_window_fits_the_longest_phrase():
    lengths = [vocabulary.choose_window_samples({"go": 0.3, "phrase": seconds}) / 16_000 for seconds in (0.3, 0.9, 2.4)]
    assert lengths == [1.0, 1.6, 3.0]


def test_negatives_are_neighbors_and_never_homophones():
    hard, frequent = dataset.find_negatives(["no", "lights on"], "know go table lights nights now".split(), "en")
    assert {"go", "lights", "table"} <= {*hard, *frequent} and "know" not in hard + frequent


def test_russian_words_get_every_kind_of_negative():
    clips = dataset.build_dataset(
        ["свет"], ["совет"], dataset.select_voices("ru"), "ru", Recordings(), common.Settings()
    )
    assert {clip.kind for clip in clips.train} >= {"keyword", "hard negative", "other word", "general", "rejected"}


def test_words_are_trained_on_although_the_test_recordings_say_them():
    recordings = Recordings([common.Splits([], [], [make_clip("go"), make_clip("goat", 1)])])
    clips = dataset.build_dataset(["go"], ["goat"], dataset.select_voices("en"), "en", recordings, common.Settings())
    assert {"go", "goat"} <= {clip.text for clip in clips.train}


def test_training_windows_cover_every_label_and_are_seeded():
    clips = [make_clip(text, seed, 0.5) for seed, text in enumerate(["Go!", "stop", "other", "", "we go home"])]
    assert [vocabulary.get_label(clip, ["go", "stop"]) for clip in clips] == [0, 1, 2, 3, None]
    (first,), (second,) = (
        list(windows.iterate_training_windows(clips, ["go", "stop"], 19_200, 80, 0)) for _ in range(2)
    )
    assert set(first[1]) == {0, 1, 2, 3} and first[0].shape[1] == 19_200
    assert np.isfinite(first[0]).all() and np.array_equal(first[0], second[0])


def test_words_in_the_transcript_are_no_false_alarms():
    clip = make_clip("Go on, go.", seconds=1.8)
    results = report.KeywordResults(
        ["go", "up"], [], Recordings(), "", {clip: report.Detection("go", ["go"] * 3 + ["up"])}
    )
    assert results.measure_false_alarms([clip]).value == pytest.approx(4000)
    assert (report.estimate_hourly_rate(0, 3600).low, report.estimate_hourly_rate(0, 3600).high) == (
        0,
        pytest.approx(3.69, abs=0.01),
    )


def test_recordings_and_background_train_a_detector(tiny_whisper_directory, capsys):
    for seed, (word, speaker) in enumerate(
        (w, s) for w in ("Ja", "nein", "_unknown_", "_silence_") for s in "abcdefgh"
    ):
        write_noise(Path("data", word, speaker, "1.wav"), seed, 0.6)
    flags = ["--data", "data", "--language", "de", "--model", tiny_whisper_directory, "--quick", "--steps", 3]
    assert run_cli("12b", *flags, "--background", "data", "--check") == 2
    assert "also a held-out recording" in capsys.readouterr().err
    assert run_cli("12b", *flags, "--background", write_noise(Path("tv.wav"), 99, 30), "--out", "run") == 0
    assert read_results("run")["verdict"]["decision"] != "ship"
    spotter = listen.load_spotter("run")
    assert spotter.words == ["ja", "nein"] and spotter.first_stage


def test_typed_words_are_detected_in_files_streams_and_the_microphone(tiny_whisper_directory, capsys, monkeypatch):
    flags = ["--words", "cancel,resume", "--small", "--quick", "--compare", "--model", tiny_whisper_directory]
    assert run_cli("12b", *flags, "--steps", 150) == 0
    (directory,) = Path().glob("results/runs/*")
    assert len(read_results(directory)["tables"][0]["rows"]) >= 6
    assert {"confusion.png", "speakers.png", "spectrograms.png", "det_curve.png"} <= {
        path.name for path in directory.iterdir()
    }
    first, second = (synthesize_tones(word, "new") for word in ("cancel", "resume"))
    waveform = audio.concatenate([audio.make_silence(1), first, audio.make_silence(2), second])
    soundfile.write("a.wav", waveform, 16_000)
    capsys.readouterr()
    assert run_cli("12b", "--use", "latest", "a.wav", "--threshold", 0.5) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [cells[1] for cells in lines] == ["cancel", "resume"]
    assert float(lines[0][0]) == pytest.approx(1.2, abs=0.5)
    assert (run_cli("12b", "--use", "latest", "a.wav", "--threshold", 0.9999), capsys.readouterr().out) == (0, "")

    soundfile.write("48k.wav", np.stack([common.resample(waveform, 1, 3)] * 2, 1), 48_000)
    Path("sounddevice.py").write_text(SOUNDDEVICE_STUB)
    package = [sys.executable, "-X", "importtime", "-m", "hometune", "12b", "--use", "latest"]
    standalone, pcm = (
        [sys.executable, keyword_listener.__file__, directory / "model.onnx"],
        Path("a.wav").read_bytes()[44:],
    )
    for command, data in [
        ([*package, "-"], pcm),
        ([*package, "-"], Path("48k.wav").read_bytes()),
        ([*package, "--mic"], pcm),
        (standalone, pcm),
    ]:
        process = subprocess.run(
            [*command, "--json", "--threshold", "0.5"],
            input=data,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
        assert [json.loads(line)["word"] for line in process.stdout.splitlines()] == ["cancel", "resume"], (
            process.stderr[-500:]
        )
        assert b" torch" not in process.stderr
    monkeypatch.syspath_prepend(Path(keyword_listener.__file__).parent)
    run_doc_example("keywords.md", "model.onnx", directory)


SOUNDDEVICE_STUB = """
import contextlib, io, sys, types, numpy
PortAudioError = ConnectionError
stream = io.BytesIO(sys.stdin.buffer.read() + bytes(64000))
def read(count):
    if not (data := stream.read(2 * count)):
        raise KeyboardInterrupt
    return numpy.frombuffer(data, "<i2")[:, None] / numpy.float32(32768), False
def InputStream(*_, **__):
    return contextlib.nullcontext(types.SimpleNamespace(read=read))
"""
