import json
import os
import random
import shutil

import huggingface_hub
import numpy as np
import pytest
from helpers import PIPER_VOICE, write_say_stub
from rapidfuzz.distance import Levenshtein

from hometune import common
from hometune.common import SAMPLE_RATE, InputError, Voice
from hometune.data import name_dataset, synthesis
from hometune.data.names import Name
from hometune.keywords import dataset as keyword_dataset
from hometune.parakeet import dataset as parakeet_dataset


@pytest.fixture
def say_log(tmp_path, monkeypatch):
    """A Mac: `say` is the only TTS program."""
    monkeypatch.setenv("PATH", str(write_say_stub(tmp_path / "bin")))
    monkeypatch.setenv("SAY_LOG", str(tmp_path / "log"))
    return tmp_path / "log"


def test_say_lists_each_natural_speaker_once(say_log, monkeypatch):
    monkeypatch.setattr(common, "PIPER_MODELS", {})
    names = [voice.speaker.removeprefix("say:") for voice in common.list_voices("en")]
    assert names == ["Daniel", "Karen", "Moira", "Rishi", "Samantha", "Tessa"]
    assert common.list_voices("ru") == [Voice("say", "Milena")]


def test_say_gets_text_without_commands_and_runs_once(say_log):
    waveform = synthesis.fetch_speech("-o x [[slnc 9000]] y", Voice("say", "Samantha"), rate=1.2)
    request = json.loads(say_log.read_text())
    assert (request["text"], request["r"], len(waveform)) == ("-o x slnc 9000 y\n", "210", 8000)
    say_log.unlink()
    assert np.array_equal(synthesis.fetch_speech("-o x [[slnc 9000]] y", Voice("say", "Samantha"), rate=1.2), waveform)
    assert not say_log.exists()


def test_tts_command_times_out(say_log, monkeypatch):
    os.mkfifo(say_log)  # The stub blocks when it opens its log.
    monkeypatch.setattr(common, "TTS_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(InputError, match="timed out"):
        common.synthesize_speech("Hello.", Voice("say", "Samantha"))


@pytest.mark.parametrize("language", ["en", "ru"])
@pytest.mark.parametrize("failed_count", [0, 1, 2])
def test_every_task_splits_the_voices_of_a_connected_mac(say_log, monkeypatch, language, failed_count):
    failed = list(common.PIPER_MODELS[language])[:failed_count]
    monkeypatch.setattr(common, "download_piper_model", lambda name: 1 / (name not in failed))
    for voices in (
        name_dataset.select_voices(language, False),
        keyword_dataset.select_voices(language),
        parakeet_dataset.select_voices(language),
    ):
        speakers = [voice.speaker for split in voices for voice in split]
        assert all(voices) and len(set(speakers)) == len(speakers)
        assert failed_count or len(voices.train) >= 2


@pytest.mark.parametrize(
    "voice", [PIPER_VOICE, Voice("espeak-ng", "en-us"), Voice("flite", "slt")], ids=lambda v: v.engine
)
def test_engines_speak_text_that_looks_like_a_command(voice):
    if voice.engine != "piper" and not shutil.which(voice.engine):
        pytest.skip(f"{voice.engine} is not installed")
    assert np.array_equal(common.synthesize_speech("[[ hello ]]", voice), common.synthesize_speech("hello", voice))
    assert len(common.synthesize_speech("--version", voice)) > 0.3 * SAMPLE_RATE
    slow, fast = (common.synthesize_speech("A somewhat longer sentence.", voice, rate) for rate in (0.7, 1.4))
    assert len(slow) > 1.2 * len(fast)


def test_carrier_sentence_is_cut_off():
    voice = Voice("piper", next(iter(common.PIPER_CARRIERS)))
    assert all(
        0.15 < len(common.synthesize_speech(word, voice)) / SAMPLE_RATE < 0.9 for word in ("on.", "off.", "stop.")
    )


def test_piper_is_deterministic_for_a_seed():
    first, repeated, other = (common.synthesize_speech("Good morning.", PIPER_VOICE, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_multi_speaker_piper_model_gets_its_speaker_id(tmp_path, monkeypatch):
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 15]>
        stub (int64[1, n] input, int64[1] input_lengths, float[3] scales, int64[1] sid) => (float[1, 1, m] output) {
            ids = Cast<to = 1>(input)  durations = Ceil(ids)  axes = Constant<value_ints = [0]>()
            frames = Unsqueeze(ids, axes)  samples = RandomNormalLike(frames)
            speaker = Cast<to = 1>(sid)  output = Mul(samples, speaker)
        }""")
    onnx.save(model, tmp_path / "stub.onnx")
    with open(common.download_piper_model(PIPER_VOICE.name)[1], "rb") as file:
        (tmp_path / "stub.json").write_text(json.dumps(json.load(file) | {"num_speakers": 3}))
    monkeypatch.setattr(common, "download_piper_model", lambda name: [tmp_path / "stub.onnx", tmp_path / "stub.json"])
    silent, audible = (common.synthesize_with_piper("Hello.", Voice("piper", "stub", n), 1.0, 0)[0] for n in (0, 2))
    assert not silent.any() and audible.all()


def test_unavailable_voice_is_skipped_with_one_line(monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: 1 / 0)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(InputError, match="install espeak-ng"):
        common.list_voices("ru", min_count=4)
    assert [line.startswith("Skipping") for line in capsys.readouterr().err.splitlines()] == [True] * 4


def test_augmentation_is_seeded_and_grows_with_its_level(speech_clips):
    speech, correlations = speech_clips[0].load(), {}
    assert common.augment_waveform(speech, "off", 1) is speech
    assert np.array_equal(common.augment_waveform(speech, "mild", 1), common.augment_waveform(speech, "mild", 1))
    for level in ("mild", "strong"):
        copies = [common.augment_waveform(speech, level, seed) for seed in range(20)]
        assert all(copy.shape == speech.shape and copy.dtype == np.float32 and abs(copy).max() <= 1 for copy in copies)
        correlations[level] = np.mean([np.corrcoef(copy, speech)[0, 1] for copy in copies])
    assert 0.4 < correlations["strong"] < correlations["mild"] < 0.99


def test_hard_negatives_sound_close_but_never_equal():
    neighbors, _, _, spliced, _ = name_dataset.find_hard_negatives(
        [Name("Knite")], ["night", "light", "table", "Oslo"], "en"
    )
    assert neighbors[0] == "light"
    assert not {"night", "Knite"} & {*neighbors, *spliced}


@pytest.mark.parametrize("name", ["Zorvane", "Кельмора"])
def test_respellings_stay_close_to_the_name(name):
    spellings = {name_dataset.respell_name(Name(name), random.Random(seed)) for seed in range(30)}
    assert len(spellings) > 3
    assert all(0 < Levenshtein.distance(spelling, name) <= 2 for spelling in spellings)


@pytest.mark.parametrize(("language", "name"), [("en", "Zorvane"), ("ru", "PostgreSQL")])
def test_name_dataset_splits_share_no_voice_and_no_phrase(stub_tts, language, name):
    splits = name_dataset.build_requests([Name(name)], name_dataset.select_voices(language, True), language, True, 0)
    for attribute in ("voice", "phrase"):
        sets = [{getattr(request, attribute) for request in split} for split in splits]
        assert sum(map(len, sets)) == len(set.union(*sets))
    assert {request.kind for request in splits[2] if name in request.text} == {"name"}
    assert all(name in request.text for split in splits for request in split if request.kind == "name")
