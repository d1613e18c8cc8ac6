"""Split recordings so that no test set shares a speaker or a phrase with the training data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hometune import common
from hometune.common import Clip, InputError, Splits

MAX_CROSS_VALIDATION_SPEAKERS = 5  # Up to this many, none can be set aside for a test.
SLOT = "0"  # stands for a name or a number in a phrase


@dataclass
class Recordings:
    """A user's recordings. `folds` ends with the split of the saved model; any others each hold out one speaker."""

    folds: list[Splits[Clip]] = field(default_factory=lambda: [Splits([], [], [])])
    regression_sets: dict[str, list[Clip]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    shares_templates: bool = False  # whether there were too few templates to hold any out

    @property
    def train(self) -> list[Clip]:
        return self.folds[-1].train

    @property
    def test(self) -> list[Clip]:
        return [clip for splits in self.folds for clip in splits.test]

    def get_sets(self) -> dict[str, list[Clip]]:
        sets = {"train": self.train, "development": self.folds[-1].development, "test": self.test}
        sets |= {f"keep: {name}": clips for name, clips in self.regression_sets.items()}
        return {name: clips for name, clips in sets.items() if clips}

    def compute_hash(self) -> str:
        sets = {name: [(c.key, c.text, c.speaker, c.kind) for c in clips] for name, clips in self.get_sets().items()}
        return common.compute_hash(list(sets.items()), self.notes)


def list_speakers(clips: Iterable[Clip]) -> list[str]:
    return sorted({clip.speaker for clip in clips} - {""})


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    return [items[index * len(items) // count] for index in range(count)] if len(items) > count else list(items)


def normalize_phrase(text: str, names: Iterable[str] = (), name_words: frozenset[str] = frozenset()) -> str:
    """Return a label that is equal for sentences that differ only in {slots}, numbers, `names` and `name_words`."""
    words = " ".join(common.split_words(re.sub(r"{\w*}", SLOT, text)))
    phrase = f" {words} "
    for name in sorted(filter(None, (" ".join(common.split_words(name)) for name in names)), key=len, reverse=True):
        phrase = phrase.replace(f" {name} ", f" {SLOT} ")
    phrase = " ".join(SLOT if word.removesuffix("'s") in name_words else word for word in phrase.split())
    phrase = re.sub(r"\d+([.,: ]\d+)*", SLOT, phrase)
    return words if phrase == SLOT else phrase  # A bare name or number has no template.


def find_name_words(texts: Iterable[str]) -> frozenset[str]:
    """Return the words that are mostly capitalized inside a sentence, except in all-caps or title-case text."""
    matches = [re.findall(r"(?<=[\w,] )[^\W\d_]{2,}", text) for text in texts if not text.isupper()]
    words = [word for words in matches if len(words) < 3 or not all(map(str.istitle, words)) for word in words]
    capitalized, lowercase = Counter(w.lower() for w in words if not w.islower()), Counter(filter(str.islower, words))
    return frozenset(word for word, count in capitalized.items() if count > lowercase[word])


def assign_phrases(texts: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Map each text to its template. Names are the listed ones, capitalized words, and any single varying word."""
    name_words = find_name_words(distinct := set(texts))
    phrases = {text: normalize_phrase(text, names, name_words) for text in distinct}
    variants, counts = defaultdict(list), Counter[str]()
    for phrase in set(phrases.values()):
        if 3 <= len(words := phrase.split()) <= 30:
            variants[phrase] = [" ".join([*words[:i], SLOT, *words[i + 1 :]]) for i in range(len(words))]
            counts.update(variants[phrase])

    def generalize(phrase: str) -> str:
        template = max(variants[phrase], key=counts.__getitem__, default=phrase)
        return template if counts[template] >= (2 if len(variants[phrase]) > 3 else 3) else phrase

    return {text: generalize(phrase) for text, phrase in phrases.items()}


def leave_one_speaker_out(speakers: Sequence[str], phrases: Sequence[str], seed: int = 0) -> dict[str, Splits[int]]:
    """Return, for each speaker, a split that tests on that speaker only. Development data holds out phrases only."""
    return {
        held_out: common.split_by_phrase([[2] if name == held_out else [0, 1] for name in speakers], phrases, seed)
        for held_out in sorted(set(speakers))
    }


def explain_shared_speakers(has_test: bool, test_speakers: set[str], unseen: Sequence[Clip], speaker_count: int) -> str:
    """Return why the test does not hold out speakers, or "" if it does."""
    if not speaker_count:
        return "no speakers are named"
    if has_test and not test_speakers:
        return "the test names no speakers"
    return "the same speakers are in training and test" if not unseen or (speaker_count == 1 and not has_test) else ""


def split_recordings(
    data: Sequence[Clip], test: list[Clip], regression_sets: dict[str, list[Clip]], seed: int
) -> Recordings:
    """Hold out as much as the number of speakers allows, and describe that in the notes."""
    test_phrases = {clip.phrase for clips in (test, *regression_sets.values()) for clip in clips}
    test_speakers, notes = set(list_speakers(test)), []
    unseen = [clip for clip in data if clip.speaker not in test_speakers]
    pool = [clip for clip in unseen or data if clip.phrase not in test_phrases]
    speakers, phrases = [clip.speaker for clip in pool], [clip.phrase for clip in pool]
    speaker_count, index_folds = len(list_speakers(pool)), []
    cross_validates = not test and 2 <= speaker_count <= MAX_CROSS_VALIDATION_SPEAKERS
    if cross_validates:
        by_speaker = leave_one_speaker_out(speakers, phrases, seed)
        index_folds = [splits for speaker, splits in by_speaker.items() if speaker and all(splits)]
        notes.append(
            f"{speaker_count} speakers are too few to set any aside. The scores come from {len(index_folds)} separate "
            "models, each trained without the speaker that it is tested on. The saved model is trained on everyone."
        )
    elif data and (reason := explain_shared_speakers(bool(test), test_speakers, unseen, speaker_count)):
        notes.append(f"These results hold for these voices only: {reason}, so no speaker is held out.")
    if speaker_count > MAX_CROSS_VALIDATION_SPEAKERS:
        index_folds.append(common.held_out_split(speakers, phrases, test=0 if test else 0.2, seed=seed))
    else:
        allowed = [0, 1] if test or cross_validates else [0, 1, 2]
        index_folds.append(common.split_by_phrase([allowed] * len(pool), phrases, seed))
    folds = [Splits(*([pool[index] for index in indices] for indices in splits)) for splits in index_folds]
    if data and not (folds[-1].train and folds[-1].development and (test or any(fold.test for fold in folds))):
        raise InputError(
            f"Too little to split: of {len(data)} clips, {len(pool)} share no speaker and no phrase with the test, and "
            f"they hold {len(set(phrases))} different phrases. Record more, with some phrases for the test alone."
        )
    if omitted_count := len(data) - sum(map(len, folds[-1])):
        notes.append(
            f"{omitted_count} of {len(data)} clips are omitted: they share a speaker or phrase with a held-out set."
        )
    folds[-1].test.extend(test)
    return Recordings(folds, regression_sets, notes)
