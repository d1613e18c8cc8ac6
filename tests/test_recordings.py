"""Decoding, validating, deduplicating and splitting recordings."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import make_noise, run_cli, write_noise, write_recordings
from hypothesis import given
from hypothesis import strategies as st

from hometune import common, transcription
from hometune.common import SAMPLE_RATE, InputError
from hometune.config import AudioConfig
from hometune.data import audio, paths, recordings, splits
from hometune.data.splits import list_speakers

CONSTRAINTS = recordings.Constraints(max_seconds=30)


def read_recordings(data=None, test=None, keep=None, constraints=CONSTRAINTS, **options):
    sources = {"data": data, "test_data": test, "keep_data": keep}
    return recordings.read_recordings(
        AudioConfig(**{k: (Path(v),) for k, v in sources.items() if v}, **options), constraints
    )


def make_tone(seconds=2.0, sample_rate=SAMPLE_RATE):
    return (0.3 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * sample_rate)) / sample_rate)).astype(np.float32)


def write_tracks(path, tracks):
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("pcm_f32le", SAMPLE_RATE, layout="mono") for _ in tracks]
        for stream, waveform in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, 0
            container.mux(stream.encode(frame))
    return path


def test_every_real_format_decodes(real_directory):
    files = [path for path in (real_directory / "formats").glob("*/*.*") if path.name != "mono_float64.wav"]  # 1 ms
    waveforms = {path.name: audio.load_audio(path) for path in files}
    assert all(map(paths.is_audio, files))
    assert all(len(waveform) >= 1600 and 0.01 < abs(waveform).max() <= 1 for waveform in waveforms.values())
    for name in [name for name in waveforms if name.startswith("audio-")]:  # one recording in eight formats
        np.testing.assert_allclose(waveforms[name], waveforms["audio-mono-16-bit-44100Hz.wav"], atol=0.02)


def test_opposite_phase_channels_and_a_later_track_are_audible():
    soundfile.write("stereo.wav", np.stack([make_tone(), -make_tone()], 1), SAMPLE_RATE)
    for path in (Path("stereo.wav"), write_tracks(Path("video.mkv"), [make_tone() * 0, make_tone()])):
        np.testing.assert_allclose(audio.load_audio(path), make_tone(), atol=1e-3)


@pytest.mark.parametrize(
    ("suffix", "damage", "expected_seconds"),
    [
        ("mp3", lambda data, _: data[:5000] + b"\xff" * 300 + data[5300:], 4),
        ("mp3", lambda data, _: data + bytes(1000), 4),
        ("mp3", lambda data, other: data + other, 8),
        ("flac", lambda data, _: data[:-100], 4),
    ],
    ids=["bad packet", "trailing padding", "two sample rates", "truncated"],
)
def test_damage_costs_only_the_damaged_packets(suffix, damage, expected_seconds):
    for name, sample_rate in (("a", 16_000), ("b", 44_100)):
        soundfile.write(f"{name}.{suffix}", make_tone(4, sample_rate), sample_rate)
    Path(f"c.{suffix}").write_bytes(damage(Path(f"a.{suffix}").read_bytes(), Path(f"b.{suffix}").read_bytes()))
    assert len(audio.load_audio(Path(f"c.{suffix}"))) / SAMPLE_RATE == pytest.approx(expected_seconds, abs=0.4)


@given(st.integers(1, 200))
def test_long_audio_is_cut_at_a_pause_without_loss(block_count):
    waveform = make_noise(0, 20)
    waveform[6 * SAMPLE_RATE : 7 * SAMPLE_RATE] = 0
    starts, chunks = zip(*audio.cut_at_pauses(np.array_split(waveform, block_count), max_seconds=8), strict=True)
    assert np.array_equal(np.concatenate(chunks), waveform)
    assert 6 < starts[1] == len(chunks[0]) / SAMPLE_RATE < 7
    assert max(map(len, chunks)) <= 8 * SAMPLE_RATE


def test_audible_input_never_gives_empty_output_silently():
    def decode_to(text):
        return lambda waveforms: [[transcription.Segment(0, 1, text)] for _ in waveforms]

    assert (
        len(list(transcription.transcribe_file(write_tracks(Path("a.mkv"), [make_tone()] * 2), decode_to("Hi.")))) == 2
    )
    assert not list(transcription.transcribe_file(write_tracks(Path("b.mkv"), [make_tone() * 0]), decode_to("Hi.")))
    with pytest.raises(InputError, match="audible"):
        list(transcription.transcribe_file(Path("a.mkv"), decode_to("...")))


def test_spans_are_cut_from_a_long_take():
    take = audio.load_audio(write_noise(Path("take.wav"), 0, seconds=70))
    Path("a.csv").write_text(
        "file;text;start;end\ntake.wav;Late.;1:05;1:06,5\ntake.wav;One.;0,5;2\ntake.wav;Two.;1,500;3\n"
    )
    for clip, (start, end) in zip(read_recordings(test="a.csv").test, [(65, 66.5), (0.5, 2), (1.5, 3)], strict=True):
        assert np.array_equal(clip.load(), take[int(start * SAMPLE_RATE) : int(end * SAMPLE_RATE)])


def test_every_problem_is_listed_at_once_with_its_row(tmp_path):
    write_recordings(tmp_path, "abcdef")
    Path("broken.wav").write_bytes(b"not audio")
    soundfile.write("quiet.wav", np.zeros(16000), 16000)
    write_noise(Path("long.wav"), 90, seconds=31)
    bad_rows = {
        "missing.wav,Hi.,a": "no such audio file",
        "broken.wav,Hi.,a": "cannot be decoded",
        "quiet.wav,Hi.,a": "silent",
        "long.wav,Hi.,a": "limit of 30 s",
        f"1.wav,{'word ' * 30},a": "cannot be spoken",
        "2.wav,,a": "no text",
        "3.wav,Hi.,": "no speaker",
        "4.wav,Other words.,f": "same audio",
        "5.wav,Hi, you.,a": "more cells",
        "6.wav,Hi ☃,a": "cannot write",
    }
    with Path("metadata.csv").open("a", encoding="utf-8") as file:
        file.write("\n".join(bad_rows))
    constraints = recordings.Constraints(30, lambda text: "cannot write" if "☃" in text else None)
    with pytest.raises(InputError) as error:
        read_recordings(tmp_path, constraints=constraints)
    for number, reason in enumerate(bad_rows.values(), 38):
        assert any(f"row {number}:" in line and reason in line for line in str(error.value).splitlines()), reason
    result = read_recordings(tmp_path, constraints=constraints, skip_bad=True)
    assert sum(map(len, result.get_sets().values())) == 36
    assert "10 unusable rows were skipped." in result.notes


@pytest.mark.parametrize("roles", [("data", "test"), ("data", "keep"), ("test", "keep")])
def test_one_recording_cannot_be_in_two_sets(roles):
    sets = [write_recordings(Path("first"), "abcdef"), write_recordings(Path("second"), "z", seed=35)]
    with pytest.raises(InputError, match="the same audio as .* two sets"):
        read_recordings(**dict(zip(roles, sets, strict=True)))


def test_reencoded_copy_is_recognized_and_another_take_is_not(speech_clips):
    clip = speech_clips[0]
    other_take = common.synthesize_speech(clip.text, clip.source["voice"], seed=1)
    for name, waveform in {"a.wav": clip.load(), "b.mp3": np.pad(0.5 * clip.load(), 3000), "c.wav": other_take}.items():
        soundfile.write(name, waveform, SAMPLE_RATE)
        Path(f"{name[0]}.csv").write_text(f"file,text\n{name},{clip.text}\n")
    assert read_recordings(test="a.csv", keep="c.csv").regression_sets
    with pytest.raises(InputError, match="same audio"):
        read_recordings(test="a.csv", keep="b.csv")


def test_repeated_rows_count_once():
    header, *rows = (write_recordings(Path(), "a", 4) / "metadata.csv").read_text().splitlines()
    Path("metadata.csv").write_text("\n".join([header, *rows * 5]))
    result = read_recordings(test=".")
    assert (len(result.test), result.notes) == (4, ["16 repeated recordings count once."])


def test_overlapping_spans_are_named_also_in_a_copy_of_the_take():
    shutil.copy(write_noise(Path("take.wav"), 0, seconds=9), "copy.wav")
    Path("a.csv").write_text("file,text,start,end\ntake.wav,One.,0,4\n")
    Path("b.csv").write_text("file,text,start,end\ncopy.wav,Two.,3,6\ncopy.wav,Three.,6,8\n")
    with pytest.raises(InputError, match=r"(?s)b.csv, row 2: overlaps a.csv, row 2 by 1.0 s.*1 unusable"):
        read_recordings(test="a.csv", keep="b.csv")


@pytest.mark.parametrize(
    ("first", "second", "names", "is_same"),
    [
        ("Call Anna at 5.", "call van dyke at 12:30", ["Van Dyke"], True),
        ("Email Maria today.", "Email Jean Paul today.", [], True),
        ("book a room for maria", "book a room for tom", [], True),
        ("BOOK A ROOM FOR MARIA", "BOOK A ROOM FOR TOM", [], True),
        ("Email Maria today.", "Visit Maria tonight.", [], False),
        ("15", "16", [], False),
        ("Lights on.", "Lights off.", [], False),
    ],
)
def test_template_with_another_name_or_number_is_one_phrase(first, second, names, is_same):
    phrases = splits.assign_phrases([first, second], names)
    assert (phrases[first] == phrases[second]) == is_same


def test_rows_that_share_a_speaker_with_the_test_are_omitted_and_counted():
    result = read_recordings(write_recordings(Path("data"), "abc"), write_recordings(Path("test"), "C", seed=50))
    assert list_speakers(result.train + result.folds[-1].development) == ["a", "b"]
    assert result.notes[0].startswith("6 of 18 clips are omitted")


def test_few_speakers_are_cross_validated():
    result = read_recordings(write_recordings(Path("data"), "abc"))
    assert [list_speakers(fold.test) for fold in result.folds] == [["a"], ["b"], ["c"], []]
    assert ["".join(list_speakers(fold.train)) for fold in result.folds] == ["bc", "ac", "ab", "abc"]
    assert "trained on everyone" in result.notes[0]


@pytest.mark.parametrize("speaker", ["", "a"])
def test_one_speaker_holds_out_phrases_with_a_note(speaker):
    result = read_recordings(write_recordings(Path("data"), [speaker], clips_per_speaker=10))
    assert [len(clips) for clips in result.get_sets().values()] == [7, 1, 2]
    assert "these voices only" in result.notes[0]


def test_repeated_data_flag_reads_both_and_check_lists_the_speakers(capsys):
    first, second = write_recordings(Path("first"), ["anna"]), write_recordings(Path("second"), ["boris"], seed=20)
    assert run_cli("12c", "--check", "--data", first, "--data", second) == 0
    assert "Speakers in train: anna, boris." in capsys.readouterr().out


def test_single_template_is_split_by_sentence_and_marked():
    rows = [f"{write_noise(Path(f'{n}.wav'), n)},Mix {n} mg/l." for n in range(10)]
    Path("a.csv").write_text("\n".join(["file,text", *rows]))
    result = read_recordings("a.csv")
    assert result.shares_templates and "these templates only" in result.notes[-1]
