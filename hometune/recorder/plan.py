"""Plan what each speaker reads. No two speakers share a sentence or a template, so a split wastes nothing."""

import itertools
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hometune import common
from hometune.data import inflection, lexicon, name_dataset
from hometune.data.name_dataset import GENERAL, HARD_NEGATIVE, NAME
from hometune.data.names import Name
from hometune.data.splits import assign_phrases
from hometune.data.synthesis import read_phrases

MIN_NAME_SENTENCES, MAX_NAME_SENTENCES = 24, 60  # per speaker
HARD_NEGATIVE_COUNT, NUMBER_COUNT, GENERAL_COUNT = 8, 3, 30
KEYWORD_REPEATS, OTHER_WORD_COUNT, KEYWORD_SENTENCE_COUNT = 3, 25, 5


class Prompt(NamedTuple):
    text: str
    kind: str
    hint: str = ""  # how to pronounce the name
    tts_text: str = ""


def deal_phrases(language: str, list_name: str, speaker_count: int) -> list[list[str]]:
    """These lists are for recordings only. Synthetic training data omits every phrase that a recording tests."""
    phrases = read_phrases(language, f"recording_{list_name}")
    return [phrases[index::speaker_count] for index in range(speaker_count)]


def plan_shared_prompts(language: str, speaker_count: int, rng: random.Random) -> list[list[Prompt]]:
    """Return the numbers and the general sentences of each speaker."""
    plans = []
    for templates, sentences in zip(
        *(deal_phrases(language, name, speaker_count) for name in ("numbers", "general")), strict=True
    ):
        numbers = [template.format(rng.randrange(2, rng.choice([100, 3000]))) for template in templates[:NUMBER_COUNT]]
        plans.append(
            [Prompt(text, "number") for text in numbers] + [Prompt(s, GENERAL) for s in sentences[:GENERAL_COUNT]]
        )
    return plans


def plan_names(names: Sequence[Name], language: str, speaker_count: int) -> list[list[Prompt]]:
    rng, (neighbors, pairs, *_) = (
        random.Random(0),
        name_dataset.find_hard_negatives(names, lexicon.load_words(language), language),
    )
    name_cycle, negatives = common.cycle_shuffled(names, rng), itertools.cycle(neighbors + pairs)
    plans = []
    for templates, shared in zip(
        deal_phrases(language, "names", speaker_count), plan_shared_prompts(language, speaker_count, rng), strict=True
    ):
        template_cycle, prompts = common.cycle_shuffled(templates, rng), []
        for name in itertools.islice(name_cycle, min(MAX_NAME_SENTENCES, max(MIN_NAME_SENTENCES, len(names)))):
            template = next(template_cycle)
            text, tts_text = (
                inflection.fill_template(template, form) for form in (name.text, name.sounds_like or name.text)
            )
            prompts.append(Prompt(text, NAME, f"{name.text}: {name.sounds_like}" if name.sounds_like else "", tts_text))
        for negative in itertools.islice(negatives, HARD_NEGATIVE_COUNT):
            text = inflection.fill_template(next(template_cycle), negative)
            prompts.append(Prompt(text[0].upper() + text[1:], HARD_NEGATIVE))
        distinct = list(dict.fromkeys(prompts + shared))
        plans.append(rng.sample(distinct, len(distinct)))
    return plans


def plan_phrases(phrases: Sequence[str], language: str, speaker_count: int) -> list[list[Prompt]]:
    """Sentences of one template go to one speaker, the largest group first to whoever has the fewest."""
    rng, templates, plans = (
        random.Random(0),
        assign_phrases(phrases, []),
        [list[Prompt]() for _ in range(speaker_count)],
    )
    groups = [
        list(group) for _, group in itertools.groupby(sorted(phrases, key=templates.__getitem__), templates.__getitem__)
    ]
    for group in sorted(groups, key=len, reverse=True):
        min(plans, key=len).extend(Prompt(text, "phrase") for text in group)
    combined = map(list.__add__, plans, plan_shared_prompts(language, speaker_count, rng))
    return [rng.sample(prompts, len(prompts)) for prompts in combined]


def plan_keywords(
    words: Sequence[str], negatives: Iterable[str], language: str, speaker_count: int
) -> list[list[Prompt]]:
    """Every speaker says every keyword, and other words of their own."""
    rng, negative_cycle, plans = random.Random(0), itertools.cycle(dict.fromkeys(negatives)), []
    for sentences in deal_phrases(language, "general", speaker_count):
        prompts = [Prompt(word, "keyword") for word in words for _ in range(KEYWORD_REPEATS)]
        others = [*itertools.islice(negative_cycle, OTHER_WORD_COUNT), *sentences[:KEYWORD_SENTENCE_COUNT]]
        prompts += [Prompt(text, "unknown") for text in others]
        plans.append(rng.sample(prompts, len(prompts)))
    return plans
