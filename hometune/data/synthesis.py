"""The built-in phrase lists, and synthetic speech through the disk cache."""

import itertools
import random
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hometune import common, files
from hometune.common import Clip, InputError, Splits, SynthesisRequest, Voice
from hometune.data import audio
from hometune.data.splits import Recordings, normalize_phrase

LANGUAGES = ("en", "ru")
SPLIT_PATTERN = (0, 0, 0, 0, 2, 0, 0, 1, 0, 2)  # the split index of each item of a list, repeating


def check_language(language: str) -> None:
    if language not in LANGUAGES:
        raise InputError(f"The built-in phrases are in en and ru, not '{language}'. Bring recordings with --data.")


def read_phrases(language: str, name: str) -> list[str]:
    check_language(language)
    lines = (Path(__file__).parent / "phrases" / language / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def select_items(items: Sequence[str], split: str, pattern: Sequence[int] = SPLIT_PATTERN) -> list[str]:
    return list(itertools.compress(items, (Splits._fields[index] == split for index in itertools.cycle(pattern))))


def select_voices(language: str, train: int, development: int, test: int, skips_slow: bool) -> Splits[Voice]:
    check_language(language)
    voices = [voice for voice in common.list_voices(language, min_count=3) if not (skips_slow and voice.is_slow)]
    return common.split_voices(voices, train, development, test)


def describe_voices(voices: Splits[Voice]) -> dict[str, list[str]]:
    return {split: [voice.speaker for voice in members] for split, members in voices._asdict().items()}


def fetch_speech(text: str, voice: Voice, rate: float = 1.0, pitch: float = 1.0, seed: int = 0) -> np.ndarray:
    key = common.compute_hash("synthetic speech", text, voice, rate, pitch, seed)
    return audio.fetch_waveform(key, lambda: common.synthesize_speech(text, voice, rate, pitch, seed))


def synthesize_clips(requests: Sequence[SynthesisRequest]) -> list[Clip]:
    return common.synthesize_clips(requests, fetch_speech)


def request_general_speech(
    count: int, split: str, voices: Sequence[Voice], language: str, seed: int, kind: str = "general"
) -> list[SynthesisRequest]:
    rng = random.Random(f"general {split} {seed}")
    sentences = common.cycle_shuffled(select_items(read_phrases(language, "general"), split), rng)
    prosody = common.sample_prosody(voices, split == "train", rng)
    return [
        SynthesisRequest(text, phrase=normalize_phrase(text), kind=kind, language=language, **next(prosody))
        for text in itertools.islice(sentences, count)
    ]


def synthesize_splits(
    requests: Sequence[Sequence[SynthesisRequest]], recordings: Recordings, targets: Sequence[str] = ()
) -> Splits[Clip]:
    """Synthesize the three splits. A training phrase that a test recording also has is omitted, except `targets`."""
    tested = [clip for clips in (recordings.test, *recordings.regression_sets.values()) for clip in clips]
    excluded = {phrase for clip in tested for phrase in (clip.phrase, normalize_phrase(clip.text))} - set(targets)
    requests = [[request for request in requests[0] if request.phrase not in excluded], *requests[1:]]
    common.log(f"Synthesizing {sum(map(len, requests))} clips")
    clips = iter(synthesize_clips(list(itertools.chain(*requests))))
    return Splits(*(list(itertools.islice(clips, len(split))) for split in requests))


def save_previews(pronunciations: dict[str, str], voice: Voice, directory: Path) -> list[Path]:
    """Save a clip of each name or phrase, so that the user can hear how it is synthesized."""
    paths = []
    for number, (text, tts_text) in enumerate(pronunciations.items(), 1):
        paths.append(directory / "name_clips" / (re.sub(r"\W+", "_", f"{number:03} {text}") + ".wav"))
        files.write_bytes(paths[-1], audio.encode_wav(fetch_speech(f"{tts_text}.", voice)))
    return paths
