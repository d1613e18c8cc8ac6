"""Atomic writes, directory locks and checksums."""

import contextlib
import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import safetensors

from hometune.common import InputError

TEMPORARY_PATTERN = f"*.hometune-{'[0-9a-f]' * 8}.partial"


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def replace_path(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        remove_path(target)
    source.replace(target)


@contextlib.contextmanager
def make_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`, and delete whatever is there afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.hometune-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
    except safetensors.SafetensorError as error:  # How safetensors reports a full disk.
        raise OSError(f"Could not write {path}: {error}. The same command resumes.") from error
    finally:
        remove_path(temporary_path)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    with make_temporary_path(path) as temporary_path:
        yield temporary_path
        replace_path(temporary_path, path)


def write_bytes(path: Path, data: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, (json.dumps(value, indent=1, ensure_ascii=False) + "\n").encode())


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Take an exclusive lock, and delete the temporary files that a killed process left."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is working in {directory}. Wait for it, or choose another.") from None
    with lock:
        for path in directory.glob(TEMPORARY_PATTERN):
            remove_path(path)
        yield
