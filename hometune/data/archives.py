"""Unpack a zip archive of recordings, such as the recording page saves, into the cache."""

import os
import time
import zipfile
import zlib
from pathlib import Path

from hometune import cache, files
from hometune.common import InputError
from hometune.data.text import check_file_size

MAX_ARCHIVE_BYTES = 4_000_000_000  # both packed and unpacked
MAX_MEMBER_COUNT = 50_000
RETENTION_SECONDS = 7 * 24 * 3600  # since the last use


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def unpack_archive(path: Path) -> Path:
    """Return the directory with the contents of `path`. zipfile keeps every member inside it, and makes no links."""
    check_file_size(path, MAX_ARCHIVE_BYTES)
    root = cache.get_directory().with_name("archives")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = root / files.compute_sha256(path)[:32]
    for other in root.iterdir():
        if (
            other != directory
            and cache.ENTRY_NAME.fullmatch(other.name)
            and time.time() - other.stat().st_mtime > RETENTION_SECONDS
        ):
            files.remove_path(other)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if len(members) > MAX_MEMBER_COUNT or sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
                limits = f"{MAX_MEMBER_COUNT:,} files and {MAX_ARCHIVE_BYTES / 1e9:g} GB"
                raise InputError(f"{path}: unpacked, it exceeds the limit of {limits}.")
            if not directory.exists():
                with files.write_atomically(directory) as temporary_directory:
                    temporary_directory.mkdir()
                    archive.extractall(temporary_directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: the archive is damaged or encrypted ({error}). Save it again.") from error
    os.utime(directory)
    return directory
