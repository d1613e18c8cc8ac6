"""Decode a user's text file."""

import math
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from hometune.common import InputError

MAX_TEXT_BYTES = 200_000_000
UNICODE_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# A few short lines cannot identify a code page, so --language selects the one that Windows uses for it.
CODE_PAGE_LANGUAGES = {
    "cp1250": "bs cs hr hu pl ro sk sl sq",
    "cp1251": "be bg kk mk ru sr uk",
    "cp1253": "el",
    "cp1254": "az tr",
    "cp1255": "he yi",
    "cp1256": "ar fa ur",
    "cp1257": "et lt lv",
    "cp1258": "vi",
    "cp874": "th",
    "cp932": "ja",
    "cp949": "ko",
    "gb18030": "zh",
}
# The wrong code page mixes alphabets inside a word, puts symbols there, or yields words of accented letters only.
MOJIBAKE = re.compile(r"[A-Za-z][Ѐ-џ]|[Ѐ-џ][A-Za-z]|[À-ÿ]{4}|\b[À-ÿ]{3}\b|[a-z][ƒ†‡ˆ‰ŠŒŽŸ]|[A-Za-z][¡-¨¯±³¹¿][a-zà-ÿ]")

INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\u00ad\u200b\u200e\u200f\ufeff]")  # The first is a terminal color code.


def read_text(path: Path, language: str = "en", max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a file in NFC, with "\\n" line ends."""
    check_file_size(path, max_bytes)
    code_pages = [page for page, languages in CODE_PAGE_LANGUAGES.items() if language in languages.split()]
    data, code_pages = path.read_bytes(), list(dict.fromkeys([*code_pages, "cp1252", "cp1251"]))
    # Almost any bytes are valid UTF-16 without a byte order mark, but real text in it has many zero bytes.
    is_utf_16 = b"\n\0" in data or data.count(0) > max(1, len(data) // 20)
    encodings = [*UNICODE_ENCODINGS, *(["utf_16_le"] if is_utf_16 else code_pages)]
    matches = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=math.inf)
    texts = {encoding: str(match) for match in matches for encoding in match.could_be_from_charset}
    for encoding in encodings:
        text = texts.get(encoding, "\0")
        if "\0" not in text and not (encoding in code_pages and MOJIBAKE.search(text)):
            return unicodedata.normalize("NFC", text).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    tried = " or ".join(["Unicode", *code_pages])
    raise InputError(f"{path}: the encoding is not {tried}, or this is not text. Save it as UTF-8.")


def check_file_size(path: Path, max_bytes: int) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes / 1e6:,g} MB")


def clean_text(text: str) -> str:
    """Collapse whitespace, and remove the invisible characters that come with pasted text."""
    return " ".join(INVISIBLE.sub("", text).split())


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
