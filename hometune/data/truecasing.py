"""Restore capitals and punctuation in plain transcripts, and measure whether a model kept them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from hometune import common
from hometune.common import UNSPACED_SCRIPTS, Clip, Hypotheses, Splits

# A word is one character in a script without spaces, and otherwise a run of letters, combining marks and digits.
LETTER = rf"(?:(?![{UNSPACED_SCRIPTS}])[\p{{L}}\p{{M}}\p{{N}}])"
WORD = regex.compile(
    rf"((?=\w)[{UNSPACED_SCRIPTS}]|{LETTER}+(?:['’]{LETTER}+|(?<=\d)[.,:]\d+)*)[\"»”)]?"
    r"((?:[ \u00a0\u202f]?[\p{Terminal_Punctuation}…])*)"
)
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}$")


class Word(NamedTuple):
    text: str
    punctuation: str  # that follows it


def parse_words(text: str) -> list[Word]:
    return [Word(*groups) for groups in WORD.findall(text)]


def align_words(words: Sequence[Word], others: Sequence[Word], language: str) -> dict[int, tuple[Word, bool]]:
    """Map each index of `words` that aligns with one of `others` to that word, and whether they are equal."""
    sides = ([" ".join(common.split_words(word.text, language)) for word in side] for side in (words, others))
    return {
        opcode.src_start + offset: (others[opcode.dest_start + offset], opcode.tag == "equal")
        for opcode in Levenshtein.opcodes(*sides)
        for offset in range(min(opcode.src_end - opcode.src_start, opcode.dest_end - opcode.dest_start))
    }


def lacks_case(text: str) -> bool:
    return text.islower() or (text.isupper() and len(text.split()) > 1)  # One word may be an acronym.


def lacks_punctuation(text: str) -> bool:
    return bool(common.split_words(text)) and not any(word.punctuation for word in parse_words(text))


def capitalize(word: str, language: str) -> str:
    return ("İ" if word[0] == "i" and language in ("tr", "az") else word[0].title()) + word[1:]


def restore_text(text: str, hypothesis: str, language: str = "en", is_uppercase: bool = False) -> str:
    """Return the same words, with the case and punctuation that they lack copied from `hypothesis`.

    `is_uppercase` says that the whole dataset is in capitals, so that a single word in capitals is no acronym.
    """
    words, model_words = parse_words(text), parse_words(hypothesis)
    adds_case, adds_punctuation = is_uppercase or lacks_case(text), lacks_punctuation(text)
    aligned, restored = align_words(words, model_words, language), list[Word]()
    for index, (word, punctuation) in enumerate(words):
        model_word, is_equal = aligned.get(index, (Word("", ""), False))
        if adds_case:
            word = common.fold_case(word, language)
            if is_equal and common.fold_case(model_word.text, language) == word:
                word = model_word.text
            starts_sentence = not restored or SENTENCE_END.search(restored[-1].punctuation)
            if word.islower() and (starts_sentence or (language == "en" and regex.match(r"i\b", word))):
                word = capitalize(word, language)
        if adds_punctuation and index == len(words) - 1:
            final = model_words[-1].punctuation if model_words else ""
            has_cased_script = text.lower() != text.upper() and not regex.search(f"[{UNSPACED_SCRIPTS}]", text)
            is_terminal = SENTENCE_END.search(final) and "." not in final
            punctuation = final if is_terminal else "." if has_cased_script or word.isdecimal() else ""
        elif adds_punctuation:
            punctuation = model_word.punctuation if is_equal or model_word.punctuation == "," else ""
        restored.append(Word(word, punctuation))
    replacements = iter(restored)

    def replace_word(match: regex.Match[str]) -> str:
        word, punctuation = next(replacements)
        is_joined = regex.match(rf"[^\s{UNSPACED_SCRIPTS}]", text, pos=match.end())  # as in "e-mail" or "15%"
        return word + match[0][len(match[1]) :] + (punctuation if adds_punctuation and not is_joined else "")

    return WORD.sub(replace_word, text)


def restore_folds(
    folds: Sequence[Splits[Clip]], transcribe: Callable[[list[Clip]], Hypotheses], names: Sequence[str] = ()
) -> tuple[list[Splits[Clip]], list[str]]:
    """Return `folds` with plain training text in the base model's style and `names` as listed, and a note."""
    clips = {clip for splits in folds for clip in splits.train}
    plain = [clip for clip in clips if lacks_case(clip.text) or lacks_punctuation(clip.text)]
    if not plain:
        return list(folds), []
    common.log("Restoring capitals and punctuation")
    is_uppercase, restored = sum(clip.text.isupper() for clip in clips) > len(clips) / 2, {}
    for clip, hypothesis in transcribe(plain).items():
        text = restore_text(clip.text, hypothesis, clip.language, is_uppercase and clip.text.isupper())
        for name in names if lacks_case(clip.text) else ():
            text = regex.sub(rf"(?i)(?<!\w){regex.escape(name)}(?!\w)", name.replace("\\", r"\\"), text)
        restored[clip] = dataclasses.replace(clip, text=text)
    note = f"{len(plain)} transcripts lacked capitals or punctuation, which were copied from the base model's output."
    return [splits._replace(train=[restored.get(clip, clip) for clip in splits.train]) for splits in folds], [note]


def pair_words(first: str, second: str, language: str) -> dict[int, Word]:
    """Map the index of each word of `first` that `second` also has to its form there."""
    aligned = align_words(parse_words(first), parse_words(second), language)
    return {index: word for index, (word, is_equal) in aligned.items() if is_equal}


def count_kept_capitals(base: Hypotheses, clip: Clip, hypothesis: str) -> tuple[int, int]:
    """Among words that both models wrote: (written as by the base model or a cased reference, capitalized by it)."""
    words, base_words = parse_words(hypothesis), pair_words(hypothesis, base[clip], clip.language)
    references = {} if lacks_case(clip.text) else pair_words(hypothesis, clip.text, clip.language)
    kept = [
        words[index].text in (base_word.text, references.get(index, base_word).text)
        for index, base_word in base_words.items()
        if base_word.text != base_word.text.lower()
    ]
    return sum(kept), len(kept)


def count_kept_punctuation(base: Hypotheses, clip: Clip, hypothesis: str) -> tuple[int, int]:
    """Among words that both models wrote: (still followed by a mark, followed by one in the base model's output).

    A mark that a punctuated reference lacks too is not counted.
    """
    words, base_words = parse_words(hypothesis), pair_words(hypothesis, base[clip], clip.language)
    references = {} if lacks_punctuation(clip.text) else pair_words(hypothesis, clip.text, clip.language)
    kept = [
        bool(words[index].punctuation)
        for index, base_word in base_words.items()
        if base_word.punctuation and references.get(index, base_word).punctuation
    ]
    return sum(kept), len(kept)
