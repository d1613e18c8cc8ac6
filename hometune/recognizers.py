"""Open any speech recognizer by name: a run, an installed release, a model directory or a hub name."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import hometune
from hometune import common, hub, run_lookup, subtitles, transcription
from hometune.common import InputError
from hometune.config import SpeechConfig
from hometune.data import decoding


def resolve_model(name: str, script: str = "") -> str:
    """Return a model directory or a hub name. "latest" is the newest run, of `script` if that is given."""
    if name == "latest":
        name = str(run_lookup.find_run(name, script)[0])
    return str(run_lookup.find_model(name, "")) if Path(name).expanduser().exists() else name


def import_model_module(model_type: str) -> ModuleType:
    return importlib.import_module(f"hometune.{hometune.TASK_PACKAGES[model_type]}.model")


def load_processor(name: str, script: str = "", language: str | None = None) -> Any:
    """Return a `Whisper` or a `Parakeet`, without its weights."""
    location = resolve_model(name, script)
    model_type = hub.read_config(hub.get_model_directory(location, ["config.json"], with_weights=False)).get(
        "model_type"
    )
    if model_type not in hometune.TASK_PACKAGES:
        raise InputError(f"{name} is not a Whisper or Parakeet TDT model: its model_type is {model_type!r}.")
    return import_model_module(model_type).load_processor(location, language)


def load_model(recognizer: Any, device: torch.device) -> Any:
    return importlib.import_module(type(recognizer).__module__).load_model(recognizer, device)


def print_transcripts(config: SpeechConfig, script: str) -> None:
    """Print each segment as it is decoded. A file that fails does not stop the others."""
    recognizer, paths = load_processor(config.use[0], script), decoding.get_audio_paths(config.use)
    if len(paths) > 1 and config.format in ("srt", "vtt"):
        raise InputError(f"--format {config.format} takes one audio file, and got {len(paths)}.")
    decode, problems = load_model(recognizer, common.select_device(config.device)).decode_chunks, []

    def iterate_segments() -> subtitles.Segments:
        for path in paths:
            try:
                yield from (
                    (str(path) if paths[1:] else "", each) for each in transcription.transcribe_file(path, decode)
                )
            except (InputError, decoding.DecodingError) as error:
                problems.append(str(error))

    for text in subtitles.FORMATTERS[config.format](iterate_segments()):
        print(text, end="", flush=True)
    if problems:
        raise InputError("\n".join(problems))
