"""What is measured on transcripts. Each metric has a limit, so each column of a report is also a gate."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hometune import common
from hometune.common import Clip, CountEvents, Hypotheses
from hometune.data import inflection, truecasing

RECALL_MARGIN = 5.0  # points
MIN_STYLE_KEPT = 85.0  # percent of the base model's capitals, and of its punctuation
NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")


@dataclass(frozen=True)
class Metric:
    label: str
    count: CountEvents
    limit: float  # on the change from the base model, in points; or on the value, if not `is_paired`
    is_minimum: bool = False
    is_paired: bool = True
    allows_significant_rise: bool = True  # within `limit`
    is_hidden_at_zero: bool = False


def count_empty_outputs(clip: Clip, hypothesis: str) -> tuple[int, int]:
    """WER misses this failure wherever the base model's insertions take it near or past 100%."""
    has_words = bool(common.split_words(clip.text))
    return int(has_words and not common.split_words(hypothesis)), int(has_words)


WER = Metric("WER", common.count_word_errors, common.WER_MARGIN)
EMPTY_OUTPUTS = Metric("empty outputs", count_empty_outputs, 2.0, is_hidden_at_zero=True)


class NameMatcher:
    """Finds whole names. A reference may have them in any letter case; a hypothesis must have the listed one.

    A Russian name is found in each of its inflected forms, and is recalled only in the form of the reference.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = {form.replace("’", "'"): name for name in names for form in inflection.list_forms(name)}
        self.names |= {name.replace("’", "'"): name for name in names}  # One name may be a form of another.
        self.forms = {form.lower(): form for form in self.names}
        spellings = [re.escape(form).replace("'", "['’]") for form in sorted(self.names, key=len, reverse=True)]
        self.pattern = re.compile(rf"(?<!\w)(?:{'|'.join(spellings) or '(?!)'})(?!\w)", re.IGNORECASE)

    def find_forms(self, text: str, is_exact: bool = False) -> Counter[str]:
        matches = (match.replace("’", "'") for match in self.pattern.findall(text))
        forms = (match if is_exact else self.forms.get(match.lower(), match) for match in matches)
        return Counter(form for form in forms if form in self.names)

    def count_names(self, forms: Counter[str]) -> Counter[str]:
        return Counter(map(self.names.__getitem__, forms.elements()))

    def find_names(self, text: str) -> Counter[str]:
        return self.count_names(self.find_forms(text))

    def compare(self, clip: Clip, hypothesis: str) -> tuple[Counter[str], Counter[str], Counter[str]]:
        """Return the names that are expected, recalled, and falsely inserted."""
        expected_forms, actual_forms = self.find_forms(clip.text), self.find_forms(hypothesis, is_exact=True)
        expected = self.count_names(expected_forms)
        return expected, self.count_names(expected_forms & actual_forms), self.count_names(actual_forms) - expected

    def count_recalled(self, clip: Clip, hypothesis: str, name: str | None = None) -> tuple[int, int]:
        expected, recalled, _ = self.compare(clip, hypothesis)
        return (recalled[name], expected[name]) if name else (recalled.total(), expected.total())

    def count_insertions(self, clip: Clip, hypothesis: str) -> tuple[int, int]:
        return self.compare(clip, hypothesis)[2].total(), 1

    @functools.cached_property
    def recall(self) -> Metric:
        return Metric("name recall", self.count_recalled, -RECALL_MARGIN, is_minimum=True)

    @functools.cached_property
    def insertions(self) -> Metric:
        return Metric("false insertions", self.count_insertions, 2.0, allows_significant_rise=False)


def make_style_metrics(base: Hypotheses) -> list[Metric]:
    counts = {"capitals kept": truecasing.count_kept_capitals, "punctuation kept": truecasing.count_kept_punctuation}
    return [
        Metric(label, functools.partial(count, base), MIN_STYLE_KEPT, is_minimum=True, is_paired=False)
        for label, count in counts.items()
    ]


def find_product_names(text: str) -> list[str]:
    """Return the words whose spelling marks them as names: Latin in Russian text, or with an inner capital."""
    latin_in_russian = re.findall(r"\b[A-Za-z]\w*", text) if re.search("[а-я]", text) else []
    capitalized = [] if truecasing.lacks_case(text) else re.findall(r"\b\w+[A-Z]\w*|(?<=[\w,] )[A-ZА-Я]\w+", text)
    return latin_in_russian or capitalized


def make_exact_match_metric(label: str, find_terms: Callable[[str], list[str]]) -> Metric:
    """Of the terms that `find_terms` finds in the reference, the fraction that the hypothesis has verbatim."""

    def count(clip: Clip, hypothesis: str) -> tuple[int, int]:
        expected = Counter(find_terms(clip.text))
        patterns = {term: rf"(?<!\w)(?<!\d[.,:]){re.escape(term)}(?!\w|[.,:]\d)" for term in expected}
        actual = Counter({term: len(re.findall(pattern, hypothesis)) for term, pattern in patterns.items()})
        return (expected & actual).total(), expected.total()

    return Metric(label, count, -RECALL_MARGIN, is_minimum=True)


NUMBER_RECALL = make_exact_match_metric("number recall", NUMBER.findall)
