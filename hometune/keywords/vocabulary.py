"""The phrases of a keyword detector: read them, validate them, and label clips with them."""

import functools
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence

from hometune import common
from hometune.common import SAMPLE_RATE, Clip, InputError, SynthesisRequest, Voice
from hometune.data import synthesis
from hometune.data.splits import Recordings
from hometune.data.text import clean_text
from hometune.keywords.keyword_listener import HOP_SAMPLES

MAX_WORD_COUNT, MAX_CHARACTERS = 50, 80
MIN_CLIPS_PER_WORD = 3  # if only recordings teach it
MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS = 1.0, 3.0
WINDOW_MARGIN_SECONDS = 0.5  # A phrase must fit in several consecutive windows.


@functools.lru_cache(maxsize=4096)  # Each clip is compared with every word, many times.
def normalize_word(text: str) -> str:
    return " ".join(common.split_words(text))


def count_occurrences(text: str, word: str) -> int:
    return len(re.findall(rf"(?<!\S){re.escape(normalize_word(word))}(?!\S)", normalize_word(text)))


def get_label(clip: Clip, words: Sequence[str]) -> int | None:
    """Return a word's index, len(words) for other speech, or len(words) + 1 for no speech.

    A sentence that contains a word gets None, since the word's position in it is unknown.
    """
    text, normalized = normalize_word(clip.text), list(map(normalize_word, words))
    if text in normalized:
        return normalized.index(text)
    if clip.kind != "rejected" and any(count_occurrences(text, word) for word in normalized if word in text):
        return None
    return len(words) if text else len(words) + 1


def validate_words(words: Sequence[str], language: str) -> list[str]:
    """Return `words` without repeats, or raise an error that names each unusable one."""
    first_spellings = {normalize_word(word): word for word in reversed(words)}
    distinct, problems = [first_spellings[key] for key in dict.fromkeys(map(normalize_word, words))], []
    if not 1 <= len(distinct) <= MAX_WORD_COUNT:
        raise InputError(f"There are {len(distinct)} words; the limit is 1 to {MAX_WORD_COUNT}. List them as a,b,c.")
    for word in distinct:
        if not normalize_word(word) or word.startswith("_"):
            problems.append(f"{word!r} is not a word that can be spoken.")
        elif len(word) > MAX_CHARACTERS:
            problems.append(f"{word!r} is longer than the limit of {MAX_CHARACTERS} characters.")
        elif language == "en" and re.search("[а-я]", normalize_word(word)):
            problems.append(f"{word!r} is not English. Add --language ru.")
    if problems:
        raise InputError("\n".join(problems))
    return distinct


def parse_words(lists: Sequence[str], language: str) -> list[str]:
    return validate_words(list(filter(None, map(clean_text, re.split("[,;\n]", ",".join(lists))))), language)


def get_recorded_words(recordings: Recordings) -> list[str]:
    """Return the texts of the training clips, except those filed as other words or as noise."""
    clips = recordings.train + recordings.folds[-1].development
    words = validate_words(sorted({normalize_word(c.text) for c in clips if c.text and c.kind != "unknown"}), "")
    counts = Counter(normalize_word(clip.text) for clip in recordings.train)
    if scarce := [f"{word!r} has {counts[word]}" for word in words if counts[word] < MIN_CLIPS_PER_WORD]:
        advice = "Record more, or list the words with --words to add synthetic voices."
        raise InputError(f"Each word needs {MIN_CLIPS_PER_WORD} training clips, but {', '.join(scarce)}. {advice}")
    return words


def check_homophones(words: Sequence[str], language: str) -> None:
    first_words, pairs = dict[str, str](), zip(words, common.phonemize(words, language), strict=True)
    clashes = [
        (first_words[phonemes], word) for word, phonemes in pairs if first_words.setdefault(phonemes, word) != word
    ]
    if clashes:
        raise InputError("\n".join(f"{first!r} and {second!r} sound the same. Omit one." for first, second in clashes))


def measure_durations(words: Sequence[str], voices: Sequence[Voice]) -> dict[str, float]:
    """Return the median duration of each word in seconds, at a normal speaking rate."""
    clips = synthesis.synthesize_clips([SynthesisRequest(word, voice) for word in words for voice in voices[:3]])
    return {word: statistics.median(clip.seconds for clip in clips if clip.text == word) for word in words}


def choose_window_samples(durations: dict[str, float]) -> int:
    limit = MAX_WINDOW_SECONDS - WINDOW_MARGIN_SECONDS
    if problems := [f"{word!r} takes {seconds:.1f} s to say" for word, seconds in durations.items() if seconds > limit]:
        raise InputError(f"{'; '.join(problems)}. The limit is {limit} s; choose a shorter phrase.")
    seconds = min(MAX_WINDOW_SECONDS, max(MIN_WINDOW_SECONDS, 1.15 * max(durations.values()) + WINDOW_MARGIN_SECONDS))
    return HOP_SAMPLES * math.ceil(seconds * SAMPLE_RATE / HOP_SAMPLES - 0.25)
