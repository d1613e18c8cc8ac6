"""Pretrained models, from a directory or from the Hugging Face Hub.

A complete cached snapshot is used without a request, so offline runs work and a model never changes under a run.
"""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub
import safetensors
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from hometune import common, files
from hometune.common import InputError

CONFIG_PATTERNS = ["*.json", "*.txt"]
WEIGHT_PATTERNS = ["model.safetensors", "model-*.safetensors", "*diffusion_pytorch_model.safetensors"]


def download_files(name: str, patterns: Sequence[str]) -> Path:
    """Return the directory `name`, or the snapshot of that hub repository with every file that matches `patterns`."""
    if (directory := Path(name).expanduser()).is_dir():
        return directory
    download = functools.partial(huggingface_hub.snapshot_download, name, allow_patterns=list(patterns))
    try:
        with contextlib.suppress(LocalEntryNotFoundError):  # It also reports an incomplete snapshot.
            directory = Path(download(local_files_only=True))
            if (directory.parents[1] / "trees" / f"{directory.name}.json").exists():  # the listing that it checks
                return directory
        return Path(download())
    except HFValidationError:
        raise InputError(f"{name} is neither a directory nor the name of a model on the hub.") from None
    except (OSError, httpx2.HTTPError) as error:
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        reason = f"the hub answered {response.status_code}" if response else "it is not cached, and the download failed"
        raise InputError(f"Cannot get the model {name}: {reason}. Check the name and the connection.") from error


def count_download_bytes(name: str) -> int:
    """Return the size of the weights that are not on this machine yet. The configs must be there."""
    if any(download_files(name, CONFIG_PATTERNS).rglob("*.safetensors")):
        return 0
    try:
        remote_files = huggingface_hub.snapshot_download(name, allow_patterns=WEIGHT_PATTERNS, dry_run=True)
    except (OSError, httpx2.HTTPError) as error:
        raise InputError(f"Cannot list the files of {name}.") from error
    return sum(file.file_size or 0 for file in remote_files)


def get_model_directory(name: str, required_files: Sequence[str], with_weights: bool = True) -> Path:
    directory = download_files(name, CONFIG_PATTERNS + WEIGHT_PATTERNS if with_weights else CONFIG_PATTERNS)
    missing = [pattern for pattern in required_files if not any(directory.glob(pattern))]
    if with_weights and not any(directory.rglob("*.safetensors")):
        missing.append("weights in safetensors format")
    if missing:
        raise InputError(f"The model {name} lacks {', '.join(missing)}.")
    return directory


def load_pretrained(loader: Any, directory: Path, **options: Any) -> Any:
    """Call `loader.from_pretrained(directory)` without log output, and report damaged files as an InputError."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return loader.from_pretrained(directory, **options)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load the model in {directory}: {str(error).splitlines()[0]}") from error


def read_config(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / "config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{directory / 'config.json'} is damaged: {error}") from error


def check_model_type(directory: Path, expected: str, name: str) -> None:
    if (actual := read_config(directory).get("model_type")) != expected:
        raise InputError(f"{name} is a model of type '{actual}'; expected '{expected}'.")


def hash_model(directory: Path) -> str:
    """Hash the weights and configs. The hub's cache already names each blob by its hash."""
    paths = [path.resolve() for path in sorted([*directory.glob("*.safetensors"), *directory.glob("*config.json")])]
    return common.compute_hash([p.name if p.parent.name == "blobs" else files.compute_sha256(p) for p in paths])


def describe_model(name: str) -> dict[str, str]:
    """Return the model's name, without a local path, and the license from its model card."""
    license_name = "see the base model's card"
    with contextlib.suppress(InputError, OSError):
        card = (download_files(name, ["README.md"]) / "README.md").read_text(encoding="utf-8", errors="replace")
        if match := re.match(r"---\n(?:(?!---).*\n)*?license: *['\"]?([\w.+-]+)", card):
            license_name = match[1]
    directory = Path(name).expanduser()
    return {"model": directory.resolve().name if directory.is_dir() else name, "licence": license_name}
