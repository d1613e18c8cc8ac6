"""A word list for each built-in language, and the search for phonetic neighbors in it."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence

import tokenizers
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from hometune import cache, common, hub

# The vocabulary of a text model's tokenizer is a cased word list in order of frequency. No weights are downloaded.
TOKENIZERS = {"en": "openai-community/gpt2", "ru": "google-bert/bert-base-multilingual-cased"}
WORD_PATTERNS = {"en": "Ġ([A-Za-z][a-z]+)", "ru": "([А-Яа-я][а-я]+)"}
PHONEME_CLASSES = "pb tdɾθð kɡ fv sz ʃʒ mnŋ lɹrɫ aæɐɑʌəɚɜ eɛ iɪᵻɨj oɔɒ uʊw".split()
CLASS_PREFIXES = {phoneme: members[0].upper() for members in PHONEME_CLASSES for phoneme in members}


@functools.cache
def load_words(language: str, min_length: int = 4) -> list[str]:
    """Return common words and proper nouns, the most frequent first."""
    path = hub.download_files(TOKENIZERS[language], ["tokenizer.json"]) / "tokenizer.json"
    token_ids = tokenizers.Tokenizer.from_file(str(path)).get_vocab()
    matches = (re.fullmatch(WORD_PATTERNS[language], token) for token in sorted(token_ids, key=token_ids.__getitem__))
    return [match[1] for match in matches if match and len(match[1]) >= min_length]


def fetch_pronunciations(words: Sequence[str], language: str) -> dict[str, str]:
    """Return each word's phonemes. A whole word list takes seconds, so the result is cached."""
    key = common.compute_hash("phonemes", words, language)
    return dict(zip(words, cache.fetch_json(key, lambda: common.phonemize(words, language)), strict=True))


def add_phoneme_classes(phonemes: str) -> str:
    """Prefix each phoneme with its class, so that a similar phoneme is one edit away and any other is two."""
    return "".join(CLASS_PREFIXES.get(phoneme, phoneme) + phoneme for phoneme in phonemes)


def find_phonetic_neighbors(
    targets: Sequence[str],
    choices: Mapping[str, str],
    count: int,
    scorer: Callable[..., float] = Levenshtein.normalized_distance,
) -> list[str]:
    """Return the nearest choice to every target, then the second nearest, up to `count` for each.

    `targets` are phonemes, and `choices` maps texts to their phonemes after `add_phoneme_classes`.
    """
    rankings = [process.extract(add_phoneme_classes(target), choices, scorer=scorer, limit=count) for target in targets]
    return [match[2] for matches in zip(*rankings, strict=True) for match in matches]
