"""The test clips on which an export is compared with PyTorch. A run records their sources, and keeps no audio."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from hometune import common, files
from hometune.common import Clip, InputError, Voice
from hometune.data import audio, synthesis
from hometune.data.splits import sample_evenly

CLIP_COUNT, MAX_SECONDS = 40, 30
FILE_NAME = "test_clips.json"
SOURCE_KEYS = ("voice", "spoken", "delivery", "file", "span")


def write_parity_set(directory: Path, clips: Sequence[Clip]) -> None:
    selected = sample_evenly([clip for clip in clips if clip.text and clip.seconds <= MAX_SECONDS], CLIP_COUNT)
    entries = [{"text": clip.text} | {k: v for k, v in clip.source.items() if k in SOURCE_KEYS} for clip in selected]
    files.write_json(directory / FILE_NAME, entries)


def recreate_clip(entry: dict, language: str) -> Clip:
    if "voice" in entry:
        waveform = synthesis.fetch_speech(entry["spoken"], Voice(*entry["voice"]), *entry["delivery"])
    else:
        ((_, waveform),) = audio.cut_spans(Path(entry["file"]), [tuple(entry["span"])], MAX_SECONDS)
    return audio.make_clip(waveform, entry["text"], language)


def read_parity_set(directory: Path, language: str) -> list[Clip]:
    """If the run's clips are unavailable, as on another machine, return synthetic general speech instead."""
    with contextlib.suppress(OSError, ValueError, KeyError, InputError):
        if clips := [recreate_clip(entry, language) for entry in json.loads((directory / FILE_NAME).read_bytes())]:
            return clips
    common.log("The run's test clips are not on this machine, so synthetic general speech is used instead.")
    language = "ru" if language == "ru" else "en"
    voices = [voice for voice in common.list_voices(language) if not voice.is_slow][:3]
    return synthesis.synthesize_clips(synthesis.request_general_speech(CLIP_COUNT // 2, "test", voices, language, 0))
