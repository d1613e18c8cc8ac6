"""Decline Russian names by their endings, and fill templates whose slot names a grammatical case."""

import re

CASES = ("gen", "dat", "acc", "ins", "loc")
# The first matching pattern applies. Its group is replaced by the ending of each of CASES.
DECLENSIONS = {
    "(?:ск|цк)(ий)": "ого ому ого им ом",
    "(?:ск|цк)(ая)": "ой ой ую ой ой",
    r"\w{3}(?:ов|ев)(а)": "ой ой у ой ой",
    r"\w{3}(?:ов|ев)()": "а у а ым е",
    "и(я)": "и и ю ей и",
    "и(й)": "я ю я ем и",
    "[гкх](а)": "и е у ой е",
    "[жчшщ](а)": "и е у ей е",
    "ц(а)": "ы е у ей е",
    "[бвдзлмнпрстф](а)": "ы е у ой е",
    r"\w(я)": "и е ю ей е",
    r"\w([йь])": "я ю я ем е",
    "[жцчшщ]()": "а у а ем е",
    "[бвгдзклмнпрстфх]()": "а у а ом е",
}
SLOT = re.compile(r"{(\w*)}")


def decline_word(word: str, case: str) -> str:
    """Latin words, acronyms and words that end in another vowel do not decline. The accusative is the animate one."""
    for pattern, endings in DECLENSIONS.items() if case and re.fullmatch("[А-ЯЁ][а-яё]{2,}", word) else ():
        if match := re.search(f"{pattern}$", word):
            return word[: match.start(1)] + endings.split()[CASES.index(case)]
    return word


def decline_name(name: str, case: str) -> str:
    return " ".join(decline_word(word, case) for word in name.split(" "))


def list_forms(name: str) -> list[str]:
    return list(dict.fromkeys([name, *(decline_name(name, case) for case in CASES)]))


def fill_template(template: str, *names: str) -> str:
    """Fill each slot, which is {} or for example {dat}, with the next of `names`."""
    remaining = iter(names)
    return SLOT.sub(lambda match: decline_name(next(remaining), match[1]), template)
