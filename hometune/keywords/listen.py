"""`hometune 12b --use`: detect keywords in files, standard input or the microphone, without importing PyTorch."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hometune import run_lookup
from hometune.data import decoding
from hometune.keywords import keyword_listener
from hometune.keywords.keyword_listener import Spotter

CONTAINER_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"caff", b".snd", b"ID3", b"\x1aE\xdf\xa3")


def load_spotter(name: str, threshold: float | None = None) -> Spotter:
    path = Path(name) if name.endswith(".onnx") else run_lookup.find_model(name, "12b_keyword_spotting", "model.onnx")
    try:
        return Spotter(path / "model.onnx" if path.is_dir() else path, threshold)
    except Exception as error:  # The errors of onnxruntime share no other base class.
        raise OSError(f"Cannot load {path}: {error}") from error


def read_standard_input() -> Iterable[np.ndarray]:
    """Decode a stream that starts with a file header, and read any other as raw PCM."""
    stream: Any = sys.stdin.buffer
    if stream.peek(4).startswith(CONTAINER_SIGNATURES):
        return decoding.stream_track(stream, block_samples=keyword_listener.HOP_SAMPLES // 4)
    return keyword_listener.read_pcm_blocks(stream)


def print_detections(use: Sequence[str], threshold: float | None, mic: bool, as_json: bool) -> None:
    spotter, sources = load_spotter(use[0], threshold), dict[str, Callable[[], Iterable[np.ndarray]]]()
    if mic and use[1:]:
        raise OSError("Give either --mic or audio files, not both.")
    if mic or list(use[1:]) == ["-"]:
        sources["-"] = keyword_listener.read_microphone_blocks if mic else read_standard_input
    else:
        sources = {str(path): functools.partial(decoding.stream_audio, path) for path in decoding.get_audio_paths(use)}
    for name, read_blocks in sources.items():
        for event in spotter.listen(read_blocks()):
            print(keyword_listener.format_event(event, as_json, name if len(sources) > 1 else ""), flush=True)


def dispatch(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("hometune 12b")
    parser.add_argument("--use", nargs="+", metavar=("RUN", "FILE"))
    parser.add_argument("--device", help="ignored: the listener runs on one CPU core")
    keyword_listener.add_listening_flags(parser)
    flags = parser.parse_args(arguments)
    print_detections(flags.use, flags.threshold, flags.mic, flags.json)
