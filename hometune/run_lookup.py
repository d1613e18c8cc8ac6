"""Find a finished run and read its results. This module does not import PyTorch."""

import json
import sys
from pathlib import Path
from typing import Any

RUNS_DIRECTORY = Path("results", "runs")
MAX_FORMAT = 1


class RunLookupError(OSError):
    pass


def read_results(directory: Path) -> dict[str, Any]:
    try:
        results = json.loads((directory / "results.json").read_bytes())
        run_format = int(results["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunLookupError(f"{directory} is not a finished run: it has no readable results.json.") from error
    if run_format > MAX_FORMAT:
        raise RunLookupError(f"{directory} is in format {run_format}, from a newer hometune. Update to open it.")
    return results


def find_run(name: str, script: str = "") -> tuple[Path, dict[str, Any]]:
    """Return a finished run and its results, by directory or as "latest". If given, `script` must match."""
    directory = Path(name)
    if name == "latest" and not directory.exists():
        paths = list(RUNS_DIRECTORY.glob(f"{script or '[0-9]'}*/results.json"))
        if not paths:
            raise RunLookupError(
                f"There is no finished run in {RUNS_DIRECTORY}. Train first, or give a run's directory."
            )
        directory = max(paths, key=lambda path: path.stat().st_mtime_ns).parent
        print(f"Using {directory}", file=sys.stderr)
    results = read_results(directory)
    if script and results.get("script") != script:
        raise RunLookupError(f"{directory} is a run of {results.get('script')}, not of {script}.")
    return directory, results


def get_output(directory: Path, name: str) -> Path:
    if not (directory / name).exists():
        raise RunLookupError(f"{directory} has no {name}: it was deleted, or this kind of run saves none.")
    return directory / name


def find_model(name: str, script: str, output_name: str = "model") -> Path:
    """Return the model of a run of `script`. An installed release or a model directory is returned as it is."""
    for directory in (Path(name), Path(name, "current")):
        is_model = any((directory / marker).is_file() for marker in ("release.json", "config.json"))
        if is_model and not (directory / "results.json").exists():
            return directory
    return get_output(find_run(name, script)[0], output_name)
