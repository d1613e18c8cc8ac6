"""Generate a synthetic dataset from a list of names, for any speech recognizer.

A model trained on the names alone writes one for every unusual word. So the same voices also say hard negatives in
the same sentences: phonetic neighbors of the names, and other rare names.
"""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence

from rapidfuzz.distance import JaroWinkler, Levenshtein

from hometune import common
from hometune.common import Clip, Splits, SynthesisRequest, Voice
from hometune.config import AudioConfig
from hometune.data import inflection, lexicon, synthesis
from hometune.data.names import Name
from hometune.data.splits import Recordings, normalize_phrase
from hometune.data.synthesis import read_phrases, select_items

NAME, HARD_NEGATIVE, GENERAL = "name", "hard negative", "general"  # clip kinds
LONG_NAME_LENGTH = 7  # characters. A shorter name turns into another word when it is respelled.
MISLABELED_FRACTION, RESPELLED_FRACTION = 0.4, 0.3
DENSE_FRACTION, SLOTS_PER_DENSE_TEMPLATE, RARE_WORD_FRACTION = 0.8, 3, 0.25
MAX_CLIPS_PER_NAME, MIN_CLIPS_PER_NAME, CLIP_BUDGET = 96, 42, 768
SIMILAR_VOWELS = {"a": "e o ah", "e": "a i", "i": "e ee", "o": "a u", "u": "oo o", "y": "ee"}
SIMILAR_VOWELS |= {"а": "о э", "е": "э и", "и": "ы е", "о": "а у", "у": "о ю", "э": "е"}
FUNCTION_WORDS = {"en": "the a in to of and his my we for at is all her", "ru": "в на и по за не он до"}


def splice_words(pair: Sequence[str], rng: random.Random) -> str:
    """Join the start of one word to the end of another at a vowel, so that the result is pronounceable."""
    vowel_indices = ([m.start() + 1 for m in re.finditer("[aeiouyаеиоуыэюя]+", word[1:])] for word in pair)
    end, start = (rng.choice(indices or [1]) for indices in vowel_indices)
    return pair[0][:end] + pair[1][start:]


def find_hard_negatives(names: Sequence[Name], words: Sequence[str], language: str) -> list[list[str]]:
    """Return five lists: similar words, words that start alike, similar word pairs, spliced names, other names."""
    rng, spellings = random.Random(0), [name.sounds_like or name.text for name in names]
    name_phonemes, pronunciations = common.phonemize(spellings, language), lexicon.fetch_pronunciations(words, language)
    proper_nouns = [word for word in words if word.istitle() and word.lower() not in pronunciations] or list(words)
    singles = {
        word: lexicon.add_phoneme_classes(phonemes)
        for word, phonemes in pronunciations.items()
        if word.islower() or word.lower() not in pronunciations
    }
    function_words, frequent_words = FUNCTION_WORDS[language].split(), list(filter(str.islower, singles))[:5000]
    function_phonemes = common.phonemize([{"a": "uh"}.get(word, word) for word in function_words], language)
    pairs = {
        f"{first} {second}": phonemes + singles[second]
        for first, phonemes in zip(function_words, map(lexicon.add_phoneme_classes, function_phonemes), strict=True)
        for second in frequent_words
    }
    neighbors, neighbor_pairs = (lexicon.find_phonetic_neighbors(name_phonemes, each, 30) for each in (singles, pairs))
    prefixed = lexicon.find_phonetic_neighbors(name_phonemes, singles, 20, JaroWinkler.distance)
    spliced = [splice_words(rng.sample([name, rng.choice(proper_nouns)], 2), rng) for name in spellings * 40]
    unrelated = [
        splice_words(rng.choices(proper_nouns, k=2), rng) if index % 2 else rng.choice(proper_nouns)
        for index in range(600 + 10 * len(names))
    ]
    name_words = {word for name in names for word in common.split_words(f"{name.text} {name.sounds_like}")}

    def remove_homophones(candidates: list[str], min_distance: int) -> list[str]:
        texts = [text for text in dict.fromkeys(candidates) if not name_words & set(common.split_words(text))]
        return [
            text
            for text, phonemes in zip(texts, common.phonemize(texts, language), strict=True)
            if phonemes
            and all(Levenshtein.distance(phonemes, name) >= min_distance for name in name_phonemes)
            and not (min_distance > 1 and any(len(name) >= 4 and name in phonemes for name in name_phonemes))
        ]

    return list(map(remove_homophones, [neighbors, prefixed, neighbor_pairs, spliced, unrelated], [1, 1, 2, 2, 3]))


def respell_name(name: Name, rng: random.Random) -> str:
    """Return the name with one vowel changed, or with its stress moved by a hyphen."""
    spelling, vowels = name.sounds_like or name.text, "".join(SIMILAR_VOWELS)
    changed = [
        spelling[: match.start()] + vowel + spelling[match.end() :]
        for match in re.finditer(f"(?!e\\b)[{vowels}]", spelling)  # A final e is silent.
        for vowel in SIMILAR_VOWELS[match[0]].split()
    ]
    syllable_starts = [match.start() for match in re.finditer(f"(?<=\\w\\w)[^\\W{vowels}][{vowels}]\\B", spelling)]
    hyphenated = [f"{spelling[:start]}-{spelling[start:]}" for start in syllable_starts]
    return rng.choice(hyphenated * 2 + changed or [spelling])


def request_sentences(
    templates: Iterable[str], fillers: Sequence[Name], kind: str, prosody: Iterator[dict], language: str
) -> list[SynthesisRequest]:
    """Fill the slots of successive templates with `fillers`, in order, until none is left."""
    requests, remaining = [], list(fillers)
    for template in templates:
        if not remaining:
            break
        slot_count = len(inflection.SLOT.findall(template))
        chosen, remaining = (remaining * slot_count)[:slot_count], remaining[slot_count:]
        text = inflection.fill_template(template, *(name.text for name in chosen))
        tts_text = inflection.fill_template(template, *(name.sounds_like or name.text for name in chosen))
        if kind != NAME and inflection.SLOT.match(template):
            text = text[0].upper() + text[1:]
        labels = (normalize_phrase(template), kind, tts_text if any(name.sounds_like for name in chosen) else "")
        fields = next(prosody)
        requests.append(SynthesisRequest(text, fields.pop("voice"), *labels, **fields, language=language))
    return requests


def sample_word(words: Sequence[str], rng: random.Random) -> str:
    return words[int(len(words) * rng.random() ** 3)]  # Frequent words are more likely.


def generate_dense_templates(language: str, rng: random.Random) -> Iterator[str]:
    """Yield templates with several slots between fragments of sentences, so that only the audio identifies a name.

    They hold twice as many names per second as a sentence does, which halves the cost of synthesis and encoding.
    """
    sentences = select_items(read_phrases(language, "general"), "train")
    text = " ".join(sentence[0].lower() + sentence[1:-1] for sentence in sentences).replace(" i ", " I ").split()
    words, cases = lexicon.load_words(language), ["", *inflection.CASES] if language == "ru" else [""]

    def sample_fragment(min_length: int) -> list[str]:
        start, length = rng.randrange(len(text)), rng.randint(min_length, 2)
        return [sample_word(words, rng) if rng.random() < RARE_WORD_FRACTION else w for w in text[start:][:length]]

    while True:
        parts = sample_fragment(0)
        for index in reversed(range(SLOTS_PER_DENSE_TEMPLATE)):
            parts += [f"{{{rng.choice(cases)}}}" + rng.choice(["", "", "", ","]), *sample_fragment(min(index, 1))]
        template = " ".join(parts).rstrip(",")
        yield template[0].upper() + template[1:] + "."


def fill_templates(
    fillers: Sequence[Name], kind: str, split: str, voices: Sequence[Voice], language: str, seed: int
) -> list[SynthesisRequest]:
    """Say each filler once: in a sentence of `split`, or for most training fillers in a dense template."""
    rng = random.Random(f"{kind} {split} {seed}")
    templates = common.cycle_shuffled(select_items(read_phrases(language, "name_templates"), split), rng)
    prosody = common.sample_prosody(voices, split == "train", rng)
    dense_count = round(DENSE_FRACTION * len(fillers)) if split == "train" else 0
    dense, in_sentences = (rng.sample(part, len(part)) for part in (fillers[:dense_count], fillers[dense_count:]))
    requests = request_sentences(templates, in_sentences, kind, prosody, language)
    return requests + request_sentences(generate_dense_templates(language, rng), dense, kind, prosody, language)


def sample_hard_negatives(groups: Sequence[Sequence[str]], count: int, split: str) -> list[Name]:
    cycles = [itertools.cycle(texts) for group in groups if (texts := select_items(group, split))]
    return list(map(Name, itertools.islice(itertools.chain.from_iterable(zip(*cycles, strict=False)), count)))


def add_respellings(fillers: Sequence[Name], rng: random.Random) -> list[Name]:
    """Mispronounce some long names, as strangers do."""
    return [
        Name(name.text, respell_name(name, rng))
        if len(name.text) >= LONG_NAME_LENGTH and rng.random() < RESPELLED_FRACTION
        else name
        for name in fillers
    ]


def mislabel_negatives(negatives: Sequence[Name], names: Sequence[Name], rng: random.Random) -> list[Name]:
    """Write a long name into the text of some hard negatives, whose audio is unchanged.

    Hard negatives are distilled from the base model, so this teaches it not to finish a name that it began by mistake.
    """
    texts = [name.text for name in names if len(name.text) >= LONG_NAME_LENGTH]

    def mislabel(negative: Name) -> Name:
        nearest = max(texts, key=lambda text: JaroWinkler.similarity(text.lower(), negative.text.lower()))
        return Name(nearest if rng.random() < 0.7 else rng.choice(texts), negative.text)

    return [
        mislabel(each) if rng.random() * len(names) < MISLABELED_FRACTION * len(texts) else each for each in negatives
    ]


def request_word_lists(count: int, voices: Sequence[Voice], language: str, seed: int) -> list[SynthesisRequest]:
    """Return sequences of unrelated words, as replay data that covers more vocabulary than the sentences."""
    rng, words = random.Random(f"words {seed}"), lexicon.load_words(language)
    texts = [" ".join(sample_word(words, rng) for _ in range(7)).capitalize() + "." for _ in range(count)]
    prosody = common.sample_prosody(voices, True, rng)
    return [SynthesisRequest(text, kind="word list", language=language, **next(prosody)) for text in texts]


def count_clips(name_count: int, quick: bool) -> list[tuple[int, int, int]]:
    """Return, for each split: clips per name, hard negatives, and general sentences."""
    if quick:
        per_name, held_out_negatives = max(6, 96 // max(name_count, 6)), min(name_count, 4)
        return [(per_name, per_name * name_count // 2, 24), (1, held_out_negatives, 4), (3, held_out_negatives, 8)]
    per_name = min(MAX_CLIPS_PER_NAME, max(MIN_CLIPS_PER_NAME, CLIP_BUDGET // max(name_count, 1)))
    return [
        (per_name, per_name * name_count * 5 // 4, 132),
        (max(1, 18 // max(name_count, 6)), 12 if name_count else 0, 18),
        (max(6, 144 // max(name_count, 6)), 36 if name_count else 0, 54),
    ]


def count_word_lists(name_count: int, quick: bool) -> int:
    return 8 if quick else 60 + 6 * name_count


def estimate_seconds(name_count: int, quick: bool, stride: int) -> float:
    """A name in a training clip takes about 1.3 s, and any other clip 2.5 s."""
    (per_name, negative_count, general_count), *held_out = count_clips(name_count, quick)
    clip_count = (general_count + count_word_lists(name_count, quick)) / stride
    clip_count += sum(counts[0] * name_count + sum(counts[1:]) for counts in held_out)
    return 1.3 * (per_name * name_count + negative_count / stride) + 2.5 * clip_count


def select_voices(language: str, quick: bool) -> Splits[Voice]:
    return synthesis.select_voices(language, train=12, development=2, test=3, skips_slow=quick)


def build_requests(
    names: Sequence[Name], voices: Splits[Voice], language: str, quick: bool, seed: int
) -> list[list[SynthesisRequest]]:
    """Return the requests of three splits that share no voice, no template and no hard negative."""
    groups = find_hard_negatives(names, lexicon.load_words(language), language) if names else []
    rng, requests = random.Random(seed), []
    for split, split_voices, counts in zip(Splits._fields, voices, count_clips(len(names), quick), strict=True):
        (per_name, negative_count, general_count), context = counts, (split, split_voices, language, seed)
        fillers, negatives = [*names] * per_name, sample_hard_negatives(groups, negative_count, split)
        if split == "train":
            fillers, negatives = add_respellings(fillers, rng), mislabel_negatives(negatives, names, rng)
        requests.append(
            fill_templates(fillers, NAME, *context)
            + fill_templates(negatives, HARD_NEGATIVE, *context)
            + synthesis.request_general_speech(general_count, *context)
        )
    requests[0] += request_word_lists(count_word_lists(len(names), quick), voices.train, language, seed)
    return requests


def build_dataset(
    names: Sequence[Name], voices: Splits[Voice], recordings: Recordings, settings: AudioConfig, stride: int = 1
) -> Splits[Clip]:
    """Of the training clips without a name, one in `stride` is kept, for a model that is expensive per clip."""
    requests = build_requests(names, voices, settings.language, settings.quick, settings.seed)
    requests[0] = [each for index, each in enumerate(requests[0]) if each.kind == NAME or index % stride == 0]
    return synthesis.synthesize_splits(requests, recordings)
