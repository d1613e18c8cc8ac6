"""Parakeet's synthetic speech: the built-in dictation dataset, and replay data."""

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence

from hometune import common
from hometune.common import Clip, Splits, SynthesisRequest, Voice
from hometune.data import synthesis
from hometune.data.splits import Recordings, normalize_phrase
from hometune.data.synthesis import read_phrases, select_items
from hometune.parakeet.model import script

SPLIT_PATTERN = (0, 2, 0, 2, 0, 1, 0, 2, 0, 2)  # The test takes a large part, to reach 100 phrases.
DICTATION_COUNTS, QUICK_DICTATION_COUNTS = (720, 60, 200), (72, 12, 16)  # train, development, test
REPLAY_COUNTS, QUICK_REPLAY_COUNTS = (100, 18, 30), (16, 6, 8)
PITCHES = (0.92, 1.0, 1.0, 1.08, 1.16)


def select_voices(language: str, min_count: int = 3) -> Splits[Voice]:
    """The held-out voices are among the ten best. Up to five more are trained on."""
    voices = [voice for voice in common.list_voices(language, min_count) if not voice.is_slow]
    train, development, test = common.split_voices(voices[:10], train=7, development=1, test=2)
    return Splits(train + voices[10:15], development, test)


def read_spellings(language: str, kind: str) -> list[tuple[str, str]]:
    """Return (text, TTS text) pairs."""
    return [(line.split(" = ")[0], line.split(" = ")[-1]) for line in read_phrases(language, kind)]


def sample_fillers(language: str, kind: str, rng: random.Random) -> Iterator[tuple[str, str]]:
    while kind == "number":
        number = str(rng.randrange(2, rng.choice([100, 100, 1000, 3000])))
        yield number, number
    yield from common.cycle_shuffled(read_spellings(language, kind), rng)


def request_dictation(
    language: str, split: str, voices: Sequence[Voice], count: int, seed: int
) -> list[SynthesisRequest]:
    """All splits share the terms to learn, but not the templates around them."""
    rng = random.Random(f"dictation {split} {seed}")
    templates = select_items(read_phrases(language, "dictation"), split, SPLIT_PATTERN)
    general = select_items(read_phrases(language, "general")[:108], split, SPLIT_PATTERN)
    general += read_phrases(language, "training_only") if split == "train" else []
    entries = templates * {"train": 4, "development": 2, "test": 1}[split] + [f"general {text}" for text in general]
    fillers = {kind: sample_fillers(language, kind, rng) for kind in {entry.split()[0] for entry in templates}}
    requests, shared_entries = [], common.cycle_shuffled(entries, rng)
    for voice in voices:
        # Training voices share one pass over the list, to cover all of it. Each held-out voice starts its own.
        voice_entries = shared_entries if split == "train" else common.cycle_shuffled(entries, rng)
        for kind, template in (entry.split(" ", 1) for entry in itertools.islice(voice_entries, count // len(voices))):
            text = tts_text = template
            for slot in re.findall(r"{\w+}", template):
                filler, tts_filler = next(fillers[kind])
                text, tts_text = text.replace(slot, filler, 1), tts_text.replace(slot, tts_filler, 1)
            rate, pitch = rng.choice([0.85, 0.95, 1.05]), rng.choice(PITCHES) if split == "train" else 1.0
            labels = (normalize_phrase(template), kind.replace("_", " "))
            requests.append(SynthesisRequest(text, voice, *labels, tts_text, rate, pitch, language=language))
    return requests


def build_dictation(
    language: str, voices: Splits[Voice], recordings: Recordings, quick: bool, seed: int
) -> Splits[Clip]:
    splits = zip(Splits._fields, voices, QUICK_DICTATION_COUNTS if quick else DICTATION_COUNTS, strict=True)
    return synthesis.synthesize_splits([request_dictation(language, *split, seed) for split in splits], recordings)


def select_replay_voices(dictation_voices: Mapping[str, Splits[Voice]]) -> dict[str, Splits[Voice]]:
    """Return the voices of the replay data, by language. Natural voices are preferred.

    In the language of `dictation_voices` they are required: a model cannot both adapt to a formant synthesizer and
    stay unchanged on it.
    """
    selected = {}
    for language in synthesis.LANGUAGES:
        voices = dictation_voices.get(language) or select_voices(language, min_count=0)
        natural = Splits(*([voice for voice in split if not voice.is_formant] for split in voices))
        if all(natural) or (all(voices) and language not in dictation_voices):
            selected[language] = natural if all(natural) else voices
    return selected


def build_replay(
    voices: Mapping[str, Splits[Voice]], held_out: Sequence[Clip], recordings: Recordings, quick: bool, seed: int
) -> Splits[Clip]:
    """Return general speech without the phrases of `held_out`. Half of the training clips are augmented."""
    requests: list[list[SynthesisRequest]] = [[], [], []]
    for language, (index, split) in itertools.product(voices, enumerate(Splits._fields)):
        count = (QUICK_REPLAY_COUNTS if quick else REPLAY_COUNTS)[index] // len(voices)
        requests[index] += synthesis.request_general_speech(
            count, split, voices[language][index], language, seed, script.REPLAY
        )
    excluded = {clip.phrase for clip in held_out}
    requests[0] = [request for request in requests[0] if request.phrase not in excluded]
    clips = synthesis.synthesize_splits(requests, recordings)
    return clips._replace(
        train=[script.augment_clip(c, "mild" if i % 2 else "off", seed) for i, c in enumerate(clips.train)]
    )
