"""report.html: one offline page with the verdict, the tables, the plots, and every clip with its word-level diff."""

import base64
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
from rapidfuzz.distance import Levenshtein

from hometune import common
from hometune.common import SAMPLE_RATE, Clip, Report

MAX_EMBEDDED_SECONDS, MAX_CLIP_SECONDS = 600, 30  # Beyond these, the page links to the original file.
MAX_SUBSTITUTION_COUNT = 30


class ClipResult(NamedTuple):
    set_name: str
    clip: Clip
    reference: str
    hypothesis: str
    baseline: str | None = None  # the first model's hypothesis


@dataclass
class ClipReport(Report):
    clips: list[ClipResult] = field(default_factory=list)


def fill_template(template: Path, data: object) -> str:
    """Return the page with `data` as JSON. No "<" is left in it, so no text can end the script element."""
    page = template.read_text(encoding="utf-8").replace(
        "/*SCRIPT*/", template.with_suffix(".js").read_text(encoding="utf-8")
    )
    return page.replace('"DATA"', json.dumps(data, ensure_ascii=False).replace("<", "\\u003c"), 1)


def make_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_mp3(clip: Clip) -> str:
    file = io.BytesIO()
    soundfile.write(file, clip.load(), SAMPLE_RATE, format="MP3", compression_level=0.7)
    return make_data_url("audio/mpeg", file.getvalue())


def describe_clip(result: ClipResult) -> dict[str, Any]:
    """The diff is a list of [reference words, hypothesis words], which are equal where the words match."""
    clip, source = result.clip, result.clip.source
    expected, actual = (common.split_words(text, clip.language) for text in (result.reference, result.hypothesis))
    diff: list[list[str]] = []
    for tag, *bounds in Levenshtein.opcodes(expected, actual).as_list():
        pair = [" ".join(expected[bounds[0] : bounds[1]]), " ".join(actual[bounds[2] : bounds[3]])]
        if tag != "equal" and diff and diff[-1][0] != diff[-1][1]:  # Adjacent edits are one substitution.
            pair = [f"{old} {new}".strip() for old, new in zip(diff.pop(), pair, strict=True)]
        diff.append(pair)
    errors = Levenshtein.distance(expected, actual)
    baseline_errors = (
        errors if result.baseline is None else common.word_errors(result.reference, result.baseline, clip.language)[0]
    )
    link = (
        f"{Path(source['file']).as_uri()}#t={source['span'][0]},{source['span'][0] + clip.seconds:.2f}"
        if "file" in source
        else ""
    )
    texts = {"reference": clip.text, "hypothesis": result.hypothesis, "baseline": result.baseline}
    labels = {"set": result.set_name, "source": clip.origin, "speaker": clip.speaker}
    return texts | labels | {"diff": diff, "errors": errors, "baselineErrors": baseline_errors, "audio": link}


def write_report(directory: Path, results: Mapping[str, Any], clip_results: Sequence[ClipResult]) -> None:
    pairs = sorted(((describe_clip(each), each.clip) for each in clip_results), key=lambda pair: -pair[0]["errors"])
    embedded, seconds = [], 0.0
    # Clips that got worse come first, and then those without a file to link to.
    for entry, clip in sorted(
        pairs,
        key=lambda pair: (
            pair[0]["errors"] <= pair[0]["baselineErrors"],
            not pair[0]["errors"],
            bool(pair[0]["audio"]),
        ),
    ):
        if clip.seconds <= MAX_CLIP_SECONDS and (seconds := seconds + clip.seconds) <= MAX_EMBEDDED_SECONDS:
            embedded.append((entry, clip))
    for (entry, _), url in zip(
        embedded, common.map_in_threads(encode_mp3, [clip for _, clip in embedded]), strict=True
    ):
        entry["audio"] = url
    substitutions = Counter(
        (old, new) for entry, _ in pairs for old, new in entry["diff"] if old and new and old != new
    )
    data = {
        "results": results,
        "plots": {path.stem: make_data_url("image/png", path.read_bytes()) for path in sorted(directory.glob("*.png"))},
        "substitutions": [[old, new, count] for (old, new), count in substitutions.most_common(MAX_SUBSTITUTION_COUNT)],
        "clips": [entry for entry, _ in pairs],
    }
    (directory / "report.html").write_text(
        fill_template(Path(__file__).with_name("report.html"), data), encoding="utf-8"
    )
