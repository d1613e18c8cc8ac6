"""Run directories: named by a hash of their inputs, locked while in use, resumed or reprinted by the same command."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import torch

from hometune import checkpoints, common, files, recipes
from hometune.common import RUNS_DIRECTORY, Clip, InputError, Report, Settings, Table
from hometune.config import Config
from hometune.data.splits import list_speakers
from hometune.evaluation import html_report
from hometune.run_lookup import read_results

# These do not change the result. Files count by their content, which Job.hash_inputs covers.
UNHASHED_SETTINGS = {"out", "device", "command", "skip_bad", "data", "test_data", "keep_data", "names"}
UNHASHED_SETTINGS |= {"previous", "background", "models"}
TRAINING_CLIPS_NAME = "training_clips.json"
IGNORED_FILES = {".lock", ".DS_Store", "name_clips"}


@dataclasses.dataclass
class Run:
    script: str
    directory: Path
    staging_directory: Path  # Outputs are written here, and moved to `directory` when the run finishes.
    config: Config
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    start_time: float = dataclasses.field(default_factory=time.monotonic)

    def is_finished(self) -> bool:
        """A run whose outputs were deleted is not finished, so the same command recreates them."""
        if not (self.directory / "results.json").exists():
            return False
        return all((self.directory / name).exists() for name in read_results(self.directory)["files"])

    def get_settings(self, fold_index: int = 0) -> Settings:
        """Return the settings for a script's training function, with checkpointing."""
        directory = self.directory / "checkpoints" / str(fold_index)
        return dataclasses.replace(self.config, resume=functools.partial(checkpoints.resume_steps, directory))

    @contextlib.contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.timings[stage] = self.timings.get(stage, 0) + time.monotonic() - start_time

    def record_training_clips(self, clips: Iterable[Clip]) -> None:
        """Save the hashes and speakers of the recordings that were trained on, so that `eval` can detect leakage."""
        recorded = [clip for clip in clips if not clip.synthetic]
        contents = {"keys": sorted({clip.key for clip in recorded}), "speakers": list_speakers(recorded)}
        files.write_json(self.staging_directory / TRAINING_CLIPS_NAME, contents)

    def finish(self, report: Report) -> None:
        """Write the results and move all outputs into place. results.json comes last, and marks the run finished."""
        staging = self.staging_directory
        report.details["files"] = sorted(str(path.relative_to(staging)) for path in staging.rglob("*"))
        timings = self.timings | {"total": time.monotonic() - self.start_time}
        common.write_results(staging, self.script, self.config, report, timings)
        html_report.write_report(staging, read_results(staging), getattr(report, "clips", []))
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "results.json"):
            files.replace_path(path, self.directory / path.name)
        files.remove_path(self.directory / "checkpoints")


class Job(Protocol):
    """One invocation of a task. Its constructor takes the Config, and reads and validates all inputs."""

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        """Return the tables and notes of --check."""

    def hash_inputs(self) -> str:
        """Return a hash of the base model and of the contents of all inputs."""

    def train(self, run: Run) -> Report: ...


def compute_run_id(script: str, config: Config, input_hash: str) -> str:
    package = Path(__file__).parent
    sources = {
        *recipes.SCRIPT_DIRECTORY.glob("*.py"),
        *package.rglob("*.py"),
        *package.rglob("*.txt"),
        *package.rglob("*.html"),
    }
    settings = {name: value for name, value in vars(config).items() if name not in UNHASHED_SETTINGS}
    return common.compute_hash(script, settings, input_hash, sorted(map(files.compute_sha256, sources)))[:12]


def check_available(directory: Path, run_id: str) -> None:
    marker = directory / ".run"
    if marker.is_file():
        if marker.read_bytes() not in (b"", run_id.encode()):
            raise InputError(f"{directory} holds a run with other settings, inputs or code. Choose another --out.")
    elif directory.is_file() or {path.name for path in directory.glob("*")} - IGNORED_FILES:
        raise InputError(f"{directory} already holds other files. Choose a new or empty directory for --out.")


@contextlib.contextmanager
def open_run(script: str, config: Config, input_hash: str) -> Iterator[Run]:
    run_id = compute_run_id(script, config, input_hash)
    directory = config.out or RUNS_DIRECTORY / f"{script}-{run_id}"
    check_available(directory, run_id)
    with files.lock_directory(directory):
        check_available(directory, run_id)  # Another run may have claimed it before the lock was taken.
        (directory / ".run").write_bytes(run_id.encode())
        for path in list(directory.glob(f"checkpoints/*/{files.TEMPORARY_PATTERN}")):
            files.remove_path(path)
        common.log(f"Working in {directory}")
        torch.manual_seed(config.seed)
        with files.make_temporary_path(directory / "staging") as staging_directory:
            staging_directory.mkdir()
            yield Run(script, directory, staging_directory, config)
        (directory / "results.json").touch()  # A reprinted run becomes the latest too.
