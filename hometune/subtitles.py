"""Format a stream of segments as text, SRT, WebVTT or JSON. The transcript stays text in each."""

import html
import json
import re
from collections.abc import Iterator

from hometune import common
from hometune.transcription import Segment

Segments = Iterator[tuple[str, Segment]]  # each with the name of its file, or "" if there is only one


def to_single_line(text: str) -> str:
    return " ".join(common.strip_control_characters(text).split())


def format_times(segment: Segment, decimal_mark: str) -> str:
    def format_time(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"

    return f"{format_time(segment.start)} --> {format_time(segment.end)}"


def format_txt(segments: Segments) -> Iterator[str]:
    for name, segment in segments:
        yield to_single_line(f"{name}: {segment.text}" if name else segment.text) + "\n"


def format_srt(segments: Segments) -> Iterator[str]:
    """SRT has no escapes. An invisible word joiner stops players from reading a tag, an override or an arrow."""
    for number, (_, segment) in enumerate(segments, 1):
        text = re.sub(r"[<{\\]|--(?=>)", "\\g<0>\u2060", to_single_line(segment.text))
        yield f"{number}\n{format_times(segment, ',')}\n{text}\n\n"


def format_vtt(segments: Segments) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for _, segment in segments:
        yield f"{format_times(segment, '.')}\n{html.escape(to_single_line(segment.text), quote=False)}\n\n"


def describe_segment(segment: Segment) -> dict[str, object]:
    words = {"words": list(map(describe_segment, segment.words))} if segment.words else {}
    return {
        "start": round(segment.start, 2),
        "end": round(segment.end, 2),
        "text": to_single_line(segment.text),
        **words,
    }


def format_json(segments: Segments) -> Iterator[str]:
    """One array, with a segment per line."""
    yield "["
    for index, (name, segment) in enumerate(segments):
        fields = ({"file": name} if name else {}) | describe_segment(segment)
        yield (",\n" if index else "\n") + json.dumps(fields, ensure_ascii=False)
    yield "\n]\n"


FORMATTERS = {"txt": format_txt, "srt": format_srt, "vtt": format_vtt, "json": format_json}
