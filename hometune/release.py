"""Publish a model as numbered versions for a static file host, and install one. docs/shipping.md has the format."""

import contextlib
import hashlib
import ipaddress
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import httpx2
import pydantic
from tqdm import tqdm

from hometune import common, files, run_lookup
from hometune.common import InputError, Table, log

INDEX_FORMAT = 1
MAX_INDEX_BYTES = 10_000_000
MAX_RELEASE_BYTES = 50_000_000_000
TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20
RECEIPT_NAME = "release.json"  # in an installed version: its entry of the index
PLAIN_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")  # It cannot lead out of the destination.
INSTALLED_NAME = re.compile(r"version-\d+-[0-9a-f]{8}")
# Only these files are published, whatever else is in model/.
MODEL_FILE_NAME = re.compile(
    r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.(safetensors(\.index\.json)?|onnx)|README\.md|merges\.txt|"
    r"(\w*config|tokenizer|vocab|normalizer|added_tokens|special_tokens_map|model_index)\.json"
)
EXPORT_FILE_NAME = re.compile(
    r"(encoder|decoder|decoder_joint|joiner)(-model)?(\.int8)?\.onnx(\.data)?|(ggml-)?model\.bin|weights\.safetensors|"
    rf"(vocab|tokens)\.txt|vocabulary\.json|{MODEL_FILE_NAME.pattern}"
)


class File(pydantic.BaseModel, strict=True):
    name: str
    bytes: pydantic.NonNegativeInt
    sha256: str


class Base(pydantic.BaseModel, strict=True):
    model: str
    licence: str


class Version(pydantic.BaseModel, strict=True, extra="allow"):
    version: pydantic.PositiveInt
    script: str
    export: str = ""  # the format, unless these are the model's own files
    base: Base
    verdict: str
    scores: dict[str, float]
    files: list[File] = pydantic.Field(min_length=1)

    def count_bytes(self) -> int:
        return sum(file.bytes for file in self.files)


class IndexHeader(pydantic.BaseModel, strict=True):
    format: int


class Index(IndexHeader):
    versions: list[Version] = pydantic.Field(min_length=1)


def check_url(url: httpx2.URL, original_url: httpx2.URL) -> None:
    """The checksums come from the same host as the files, so they do not replace TLS."""
    is_loopback = url.host == "localhost"
    with contextlib.suppress(ValueError):
        is_loopback = ipaddress.ip_address(url.host).is_loopback
    if url.scheme != "https" and not (url.scheme == original_url.scheme == "http" and is_loopback):
        raise InputError(f"Refusing {url}: use https. Plain http is allowed only on loopback, and never after https.")


def read_chunks(source: str, name: str) -> Iterator[bytes]:
    """Yield the contents of one file of a release directory, from disk or from a server."""
    try:
        if "://" not in source:
            with Path(source, name).open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            return
        url = httpx2.URL(f"{source.rstrip('/')}/{name}")
        hooks = {"request": [lambda request: check_url(request.url, url)]}  # It also runs for each redirect.
        options: dict = {"follow_redirects": True, "timeout": TIMEOUT_SECONDS, "trust_env": url.scheme == "https"}
        headers = {"User-Agent": "hometune", "Accept-Encoding": "identity"}
        with httpx2.Client(event_hooks=hooks, headers=headers, **options) as client, client.stream("GET", url) as reply:
            yield from reply.raise_for_status().iter_bytes(CHUNK_BYTES)
    except (OSError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Could not copy {name} from {source}: {reason}. Nothing was changed.") from error


def read_index(source: str) -> list[Version]:
    data = b""
    for chunk in read_chunks(source, "index.json"):
        if len(data := data + chunk) > MAX_INDEX_BYTES:
            raise InputError(f"The index.json of {source} exceeds the limit of {MAX_INDEX_BYTES:,} bytes.")
    try:
        if (index_format := IndexHeader.model_validate_json(data).format) > INDEX_FORMAT:
            raise InputError(f"{source} is in format {index_format}, from a newer hometune. Update to read it.")
        versions = Index.model_validate_json(data).versions
    except pydantic.ValidationError:
        raise InputError(f"The index.json of {source} is damaged, or is not a hometune release.") from None
    for version in versions:
        names = [RECEIPT_NAME, *(file.name.lower() for file in version.files)]
        if len(set(names)) < len(names) or not all(map(PLAIN_FILE_NAME.fullmatch, names)):
            raise InputError(f"Refusing {source}: version {version.version} lacks distinct, plain file names.")
    return versions


def describe_file(path: Path) -> File:
    return File(name=path.name, bytes=path.stat().st_size, sha256=files.compute_sha256(path))


def check_same_product(existing: Version, script: str, export: str, location: object) -> None:
    """An app loads one kind of model, so a site and an installation each hold one kind."""
    actual, expected = f"{existing.script} {existing.export}".strip(), f"{script} {export}".strip()
    if actual != expected:
        raise InputError(f"{location} holds models of {actual}, not of {expected}. Choose another directory.")


def publish_run(run: str, directory: Path, force: bool, export: str = "") -> None:
    run_directory, results = run_lookup.find_run(run)
    candidates = [*run_directory.glob("model/*"), *run_directory.glob("model.onnx")]
    paths = sorted(path for path in candidates if MODEL_FILE_NAME.fullmatch(path.name))
    if export:
        exports = {path.name: path for path in run_directory.glob("exports/*")}
        if export not in exports:
            raise InputError(f"{run_directory} has no export '{export}'. It has: {', '.join(exports) or 'none'}.")
        paths = sorted(path for path in exports[export].iterdir() if EXPORT_FILE_NAME.fullmatch(path.name))
    decision = results["verdict"]["decision"]
    if not any(path.suffix in (".safetensors", ".onnx", ".bin") for path in paths):
        raise InputError(f"{run_directory} holds no model to publish.")
    if decision != "ship" and not force:
        reasons = "".join(f"\n- {reason}" for reason in results["verdict"]["reasons"])
        raise InputError(f"The run's verdict is '{decision}'. To publish it anyway, add --force.{reasons}")
    if run_directory.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{directory} contains the run, so serving it would expose transcripts. Choose another.")
    with files.lock_directory(directory):
        versions = read_index(str(directory)) if (directory / "index.json").exists() else []
        entries = [describe_file(path) for path in paths]
        if versions:
            check_same_product(versions[-1], results["script"], export, directory)
            if versions[-1].files == entries:
                return log(f"This model is already version {versions[-1].version} in {directory}.")
        # A killed publish can leave a directory that the index lacks. Its number is not reused.
        used = [entry.version for entry in versions] + [int(p.name) for p in directory.iterdir() if p.name.isdecimal()]
        number = max(used, default=0) + 1
        fields = {"script": results["script"], "base": Base(**results["base"]), "scores": results["headline"]}
        version = Version(version=number, export=export, verdict=decision, files=entries, **fields)
        with files.write_atomically(directory / str(number)) as temporary_directory:
            temporary_directory.mkdir()
            for path in paths:
                shutil.copyfile(path, temporary_directory / path.name).chmod(0o444)
        files.write_json(
            directory / "index.json", Index(format=INDEX_FORMAT, versions=[*versions, version]).model_dump()
        )
    log(f"Published version {number} in {directory}. Serve that directory from any static file host.")


def describe_version(version: Version | None) -> dict[str, str]:
    if not version:
        return {"version": "none"}
    description = {
        "version": str(version.version),
        "size": f"{version.count_bytes() / 1e6:.1f} MB",
        "verdict": version.verdict,
        "base model": f"{version.base.model} ({version.base.licence})",
    }
    for name, score in version.scores.items():
        is_percentage = not name.endswith(("_per_hour", "_distance"))
        description[f"held-out {name}"] = f"{score:.1f}%" if is_percentage else f"{score:.1f}"
    return description


def download_version(source: str, version: Version, directory: Path) -> None:
    directory.mkdir()
    for file in version.files:
        digest, byte_count = hashlib.sha256(), 0
        chunks = read_chunks(source, f"{version.version}/{file.name}")
        with (directory / file.name).open("wb") as output:
            for chunk in tqdm(chunks, file.name, file.bytes // CHUNK_BYTES + 1, leave=False, disable=None, unit="MB"):
                digest.update(chunk)
                if (byte_count := byte_count + output.write(chunk)) > file.bytes:
                    break  # A server cannot fill the disk.
        if byte_count != file.bytes:
            raise InputError(f"{file.name} has {byte_count} bytes; expected {file.bytes}. Nothing was changed.")
        if digest.hexdigest() != file.sha256:
            raise InputError(f"{file.name} has the wrong checksum. Nothing was changed.")
    files.write_json(directory / RECEIPT_NAME, version.model_dump())


def read_receipt(directory: Path) -> Version | None:
    with contextlib.suppress(OSError, pydantic.ValidationError):
        return Version.model_validate_json((directory / RECEIPT_NAME).read_bytes())
    return None


def is_installed(directory: Path, version: Version) -> bool:
    paths = (directory / file.name for file in version.files)
    return read_receipt(directory) == version and [describe_file(p) for p in paths if p.is_file()] == version.files


def confirm(question: str) -> bool:
    if not sys.stdin or not sys.stdin.isatty():
        raise InputError("There is no terminal to ask on. Add --yes to install without asking.")
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def install_version(source: str, destination: Path, version: int | None, yes: bool) -> None:
    source, current = source.removesuffix("/index.json"), destination / "current"
    versions = {entry.version: entry for entry in read_index(source)}
    number = version or max(versions)
    if number not in versions:
        raise InputError(f"There is no version {number}. {source} has {', '.join(map(str, versions))}.")
    offered = versions[number]
    if offered.count_bytes() > MAX_RELEASE_BYTES:
        raise InputError(f"Version {number} exceeds the limit of {MAX_RELEASE_BYTES / 1e9:g} GB.")
    is_our_link = current.is_symlink() and INSTALLED_NAME.fullmatch(str(current.readlink()))
    if current.exists(follow_symlinks=False) and not is_our_link:
        raise InputError(f"{current} was not made by an install, so it is left alone. Choose another DEST.")
    if is_installed(current, offered):
        return log(f"Version {number} is already installed in {current}.")
    if (installed := read_receipt(current)) and installed not in versions.values():
        check_same_product(installed, offered.script, offered.export, current)
    old, new = describe_version(installed), describe_version(offered)
    rows = [[name, old.get(name, ""), new.get(name, "")] for name in new | old]
    common.print_tables([Table("As published", ["", "installed", "offered"], rows)])
    if not yes and not confirm(f"Install version {number}?"):
        return log("Nothing was changed.")
    with files.lock_directory(destination):
        target = next((path for path in destination.glob(f"version-{number}-*") if is_installed(path, offered)), None)
        if not target:  # Always a new directory: a running app may be reading any other.
            target = destination / f"version-{number}-{uuid.uuid4().hex[:8]}"
            with files.write_atomically(target) as temporary_directory:
                download_version(source, offered, temporary_directory)
        with files.write_atomically(current) as link:
            link.symlink_to(target.name)
    log(f"Installed version {number} in {current}.")
