"""Find a user's files as they were meant, whatever the letter case, the slashes and the hidden files."""

import functools
import os
from pathlib import Path

from hometune.common import InputError
from hometune.data.text import fold_name

MAX_FILE_COUNT = 200_000
AUDIO_SUFFIXES = "3gp aac aif aifc aiff amr au caf flac m4a m4b mkv mov mp3 mp4 oga ogg opus sph wav webm wma".split()
AUDIO_SUBDIRECTORIES = ("", "clips", "wavs", "wav", "audio")


def is_hidden(name: str) -> bool:
    """Includes .DS_Store, the ._ files that macOS writes, and Excel's lock files."""
    return name.startswith((".", "~$", "__MACOSX"))


def is_audio(path: Path) -> bool:
    return path.suffix[1:].lower() in AUDIO_SUFFIXES


@functools.lru_cache(maxsize=256)
def index_directory(directory: Path) -> dict[str, list[Path]]:
    """Return the entries by case-folded name, and audio files also by their stem."""
    entries: dict[str, list[Path]] = {}
    for path in directory.iterdir() if os.path.isdir(directory) else []:
        for name in [path.name, path.stem] if is_audio(path) else [path.name]:
            entries.setdefault(fold_name(name), []).append(path)
    return entries


def resolve_file(directory: Path, name: str) -> Path:
    """Return the file that a manifest in `directory` refers to. It may come from a case-insensitive file system."""
    relative_path = Path(name.strip().replace("\\", "/"))
    for subdirectory in AUDIO_SUBDIRECTORIES:
        path = directory / subdirectory
        for part in relative_path.parts:
            matches = [path / part] if os.path.exists(path / part) else index_directory(path).get(fold_name(part), [])
            path = matches[0] if len(matches) == 1 else path / part
        if os.path.isfile(path):
            return path
    return directory / relative_path


def list_files(directory: Path) -> list[Path]:
    """Return all files that are not hidden, sorted. Symbolic links are followed, except in cycles."""
    paths: list[Path] = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        resolved = Path(parent).resolve()
        visible = [name for name in subdirectories if not is_hidden(name)]
        subdirectories[:] = [name for name in visible if not resolved.is_relative_to((resolved / name).resolve())]
        paths += [Path(parent, name) for name in names if not is_hidden(name)]
        if len(paths) > MAX_FILE_COUNT:
            raise InputError(f"{directory}: more than the limit of {MAX_FILE_COUNT:,} files.")
    return sorted(paths)
