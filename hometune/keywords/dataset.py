"""Generate the synthetic speech of a keyword detector: its phrases, hard negatives, and other speech."""

import itertools
import random
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from hometune import common
from hometune.common import Clip, Splits, SynthesisRequest, Voice
from hometune.data import lexicon, name_dataset, synthesis
from hometune.data.splits import Recordings
from hometune.data.synthesis import select_items
from hometune.keywords.vocabulary import get_label

KEYWORD, HARD_NEGATIVE, REJECTED, OTHER_WORD = "keyword", "hard negative", "rejected", "other word"  # clip kinds
FREQUENT_WORD_COUNT, NEIGHBOR_SEARCH_COUNT = 1500, 12_000  # of the word list


def select_voices(language: str) -> Splits[Voice]:
    """Natural voices are few and matter most in training, so the held-out splits get few, plus some formant voices."""
    synthesis.check_language(language)
    voices = common.list_voices(language, min_count=3)
    held_out_count = max(1, min(3, sum(not voice.is_formant for voice in voices) // 8))
    train, development, test = common.split_voices(voices, len(voices), held_out_count, held_out_count)
    for split in (development, test) * 3:
        if len(train) > 12:
            split.append(train.pop())
    return Splits(train, development, test)


def find_negatives(words: Sequence[str], word_list: Sequence[str], language: str) -> tuple[list[str], list[str]]:
    """Return hard negatives and frequent words. For a phrase, the first include its parts and one-word changes."""
    pronunciations = lexicon.fetch_pronunciations(word_list[:NEIGHBOR_SEARCH_COUNT], language)
    choices = {word: lexicon.add_phoneme_classes(phonemes) for word, phonemes in pronunciations.items()}
    hard_negatives = lexicon.find_phonetic_neighbors(common.phonemize(words, language), choices, 40)
    for parts in (word.split() for word in words if " " in word):
        neighbors = [lexicon.find_phonetic_neighbors([each], choices, 25) for each in common.phonemize(parts, language)]
        substituted = [
            " ".join([*parts[:index], other, *parts[index + 1 :]])
            for index in range(len(parts))
            for other in [*neighbors[index][10:], *word_list[100:115]]
        ]
        hard_negatives = [*parts * 10, *substituted, *hard_negatives]
    targets = list(map(lexicon.add_phoneme_classes, common.phonemize(words, language)))

    def remove_near_homophones(texts: Sequence[str]) -> list[str]:
        """Speakers vary by one similar phoneme, as in "of" and "off", so such texts are not negatives."""
        return [
            text
            for text, phonemes in zip(texts, common.phonemize(texts, language), strict=True)
            if phonemes
            and all(Levenshtein.distance(lexicon.add_phoneme_classes(phonemes), each) > 1 for each in targets)
        ]

    return remove_near_homophones(hard_negatives), remove_near_homophones(word_list[:FREQUENT_WORD_COUNT])


def request_words(
    texts: Sequence[str], count: int, kind: str, voices: Sequence[Voice], rng: random.Random
) -> list[SynthesisRequest]:
    """The final punctuation varies the intonation."""
    if any(voice.is_slow for voice in voices):  # It costs too much to get a natural voice's four fifths.
        voice_cycle = common.cycle_shuffled(voices, rng)
    else:
        voice_cycle = (prosody["voice"] for prosody in common.sample_prosody(voices, False, rng))
    requests = []
    for text, voice in zip(itertools.islice(common.cycle_shuffled(texts, rng), count), voice_cycle, strict=False):
        tts_text, rate = (
            text + rng.choice("..!?,"),
            rng.choice([0.65, 0.8, 1.0, 1.2] if len(text) < 8 else [0.8, 1.0, 1.15, 1.3]),
        )
        seed = rng.randrange(1000) if voice.engine == "piper" else 0
        requests.append(SynthesisRequest(text, voice, text, kind, tts_text, rate, seed=seed))
    return requests


def count_clips(word_count: int, quick: bool) -> list[tuple[int, ...]]:
    """Return, for each split: clips per word, clips of other words, sentences, and word lists."""
    held_out = (max(3, min(40, 120 // word_count)), 80, 10, 0)
    counts = [(max(50, min(200, 900 // word_count)), 900, 130, 200), (0, 0, 0, 0), held_out]
    return [tuple(-(-count // (6 if quick else 1)) for count in split) for split in counts]


def build_dataset(
    words: Sequence[str],
    rejected: Sequence[str],
    voices: Splits[Voice],
    language: str,
    recordings: Recordings,
    settings: common.Settings,
    includes_words: bool = True,
) -> Splits[Clip]:
    """Return training and test clips that share only `words` and `rejected`. The development split is empty."""
    word_list = lexicon.load_words(language, min_length=2)
    hard_negatives, frequent_words = find_negatives(words, word_list, language)
    requests = []
    for split, split_voices, counts in zip(
        Splits._fields, voices, count_clips(len(words), settings.quick), strict=True
    ):
        (per_word, other_count, sentence_count, list_count), rng = (
            counts,
            random.Random(f"keywords {split} {settings.seed}"),
        )
        groups = [([word], per_word, KEYWORD) for word in words if includes_words]
        groups += [([text], -(-per_word // 3), REJECTED) for text in rejected]
        groups += [(select_items(hard_negatives, split), other_count // 2, HARD_NEGATIVE)]
        groups += [(select_items(frequent_words, split), other_count // 2, OTHER_WORD)]
        requests.append([request for group in groups for request in request_words(*group, split_voices, rng)])
        requests[-1] += synthesis.request_general_speech(sentence_count, split, split_voices, language, settings.seed)
        requests[-1] += name_dataset.request_word_lists(list_count, split_voices, language, settings.seed)
    return synthesis.synthesize_splits(requests, recordings, [*words, *rejected])


def synthesize_calibration_speech(
    words: Sequence[str], voices: Sequence[Voice], language: str, settings: common.Settings
) -> list[np.ndarray]:
    """Return augmented word lists without `words`. They are not those of the training data."""
    count = count_clips(len(words), settings.quick)[0][-1]
    clips = synthesis.synthesize_clips(name_dataset.request_word_lists(count, voices, language, -1 - settings.seed))
    negatives = [clip for clip in clips if get_label(clip, words) == len(words)]
    return [common.augment_waveform(clip.load(), "mild", index) for index, clip in enumerate(negatives)]
