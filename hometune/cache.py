"""The disk cache of synthetic speech, frozen-layer outputs and transcripts.

An entry is named by a hash of its inputs and ends with a checksum, so runs share the cache without locks and a
damaged entry is recomputed. The least recently used entries are evicted.
"""

import contextlib
import itertools
import json
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from hometune import common, files
from hometune.common import Clip, InputError

DEFAULT_LIMIT_GB = 20.0
ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\..*\.partial)?")

_eviction_lock = threading.Lock()
_bytes_until_eviction = 0.0


def get_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hometune"
    return Path(os.environ.get("HOMETUNE_CACHE") or default).expanduser() / "entries"


def get_limit_bytes() -> float:
    try:
        return float(os.environ.get("HOMETUNE_CACHE_GB") or DEFAULT_LIMIT_GB) * 1e9
    except ValueError:
        raise InputError("HOMETUNE_CACHE_GB must be a number of gigabytes, such as 20.") from None


def evict_entries() -> None:
    """Delete the least recently used entries until a tenth of the limit is free."""
    entries = []
    for entry in os.scandir(get_directory()):
        with contextlib.suppress(FileNotFoundError):  # Another run may be evicting too.
            status = entry.stat()
            is_being_written = entry.name.endswith(".partial") and time.time() - status.st_mtime < 3600
            if ENTRY_NAME.fullmatch(entry.name) and not is_being_written:
                entries.append((status.st_mtime, status.st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - 0.9 * get_limit_bytes()
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size


def compute_checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4, "little")


def read_entry(key: str) -> bytes | None:
    """Return None if the entry is missing or damaged."""
    path = get_directory() / key
    try:
        stored = path.read_bytes()
        os.utime(path)
    except FileNotFoundError:
        return None
    data = stored[:-4]
    return data if stored[-4:] == compute_checksum(key, data) else None


def write_entry(key: str, data: bytes) -> None:
    global _bytes_until_eviction
    directory = get_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds parts of recordings.
    with _eviction_lock:
        _bytes_until_eviction -= len(data)
        if _bytes_until_eviction <= 0:
            evict_entries()
            _bytes_until_eviction = 0.1 * get_limit_bytes() - len(data)
    files.write_bytes(directory / key, data + compute_checksum(key, data))


def fetch_bytes(key: str, compute: Callable[[], bytes]) -> bytes:
    if (data := read_entry(key)) is None:
        write_entry(key, data := compute())
    return data


def fetch_json(key: str, compute: Callable[[], Any]) -> Any:
    return json.loads(fetch_bytes(key, lambda: json.dumps(compute()).encode()))


class DiskTensorCache(common.TensorCache):
    """The scripts' TensorCache on disk, so that memory does not grow with the dataset and later runs reuse it.

    On CUDA the disk is slower than a training step, so entries also stay on the device while it is mostly empty.
    """

    def __init__(self, namespace: str, device: torch.device) -> None:
        self.namespace, self.device = namespace, device

    def read(self, key: str) -> Tensor | None:
        data = read_entry(common.compute_hash(self.namespace, key))
        return safetensors.torch.load(data)["value"] if data else None

    def fetch(self, keys: Sequence[str], compute: Callable[[], Iterable[Tensor]]) -> list[Tensor]:
        cached = {key: self[key] if key in self else self.read(key) for key in keys}
        tensors = {key: tensor for key, tensor in cached.items() if tensor is not None}
        if len(tensors) < len(cached):
            for key, tensor in zip(keys, compute(), strict=True):
                if key not in tensors:
                    tensors[key] = tensor.contiguous()
                    write_entry(
                        common.compute_hash(self.namespace, key), safetensors.torch.save({"value": tensors[key]})
                    )
        tensors = {key: tensor.to(self.device) for key, tensor in tensors.items()}
        if self.device.type == "cuda" and torch.cuda.memory_allocated() < torch.cuda.mem_get_info()[1] / 4:
            self.update(tensors)
        return [tensors[key] for key in keys]


def transcribe_with_cache(
    clips: Iterable[Clip], decode: Callable[[Sequence[Clip]], list[str]], model_key: object, batch_size: int
) -> dict[Clip, str]:
    """Decode batches of similar length. Each batch is cached, so a resumed run skips it."""
    ordered = sorted(set(clips), key=lambda clip: (clip.seconds, clip.key, clip.text, clip.origin))
    hypotheses: dict[Clip, str] = {}
    for batch in tqdm(list(itertools.batched(ordered, batch_size, strict=False)), leave=False, disable=None):
        key = common.compute_hash("transcripts", model_key, [clip.key for clip in batch])
        hypotheses.update(zip(batch, fetch_json(key, lambda: decode(batch)), strict=True))  # noqa: B023
    return hypotheses
