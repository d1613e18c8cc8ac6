"""Convert a fine-tuned model for an app's runtime, and verify in that runtime that it transcribes as PyTorch does."""

import importlib
import importlib.util
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from hometune import common, files, recipes, recognizers, run_lookup
from hometune.common import Clip, Hypotheses, InputError, Table, format_estimate
from hometune.evaluation import parity_set, reports


class Format(NamedTuple):
    """`module` has `write_<format>` and `load_<format>`."""

    module: str
    runtime: str
    requirement: str  # as pip names it


FORMATS = {
    recipes.WHISPER: {
        "ct2": Format("hometune.whisper.export", "faster-whisper", "faster-whisper"),
        "ggml": Format("hometune.whisper.export", "whisper.cpp", "pywhispercpp"),
        "mlx": Format("hometune.whisper.mlx_export", "mlx-whisper", "mlx-whisper"),
    },
    recipes.PARAKEET: {
        "onnx": Format("hometune.parakeet.export", "onnx-asr", "onnx-asr"),
        "sherpa": Format("hometune.parakeet.export", "sherpa-onnx", "sherpa-onnx"),
        "mlx": Format("hometune.parakeet.mlx_export", "parakeet-mlx", "parakeet-mlx"),
    },
}


def verify_export_parity(runtime: str, clips: Sequence[Clip], actual: Hypotheses, expected: Hypotheses) -> None:
    change = common.measure_change(clips, actual, expected)
    rows = [
        ["PyTorch", format_estimate(common.measure_rate(clips, expected)), ""],
        [runtime, format_estimate(common.measure_rate(clips, actual)), format_estimate(change, is_change=True)],
    ]
    equal_count = sum(common.split_words(expected[clip]) == common.split_words(actual[clip]) for clip in clips)
    note = f"{equal_count} of the {len(clips)} transcripts have the same words."
    reports.print_report([Table("The same clips in both runtimes", ["runtime", "WER", "WER change"], rows, [note])])
    if change.is_significant:  # In either direction: an export that scores better is not the tested model either.
        difference = format_estimate(change, is_change=True).detail
        raise InputError(f"The export failed: its WER differs by {difference}. Nothing was saved.")


def export_run(run: str, to: str | None, int8: bool, out: Path | None) -> None:
    scripts = [script for script, formats in FORMATS.items() if to in formats]
    run_directory, results = run_lookup.find_run(run, scripts[0] if run == "latest" and len(scripts) == 1 else "")
    formats = FORMATS.get(results["script"], {})
    if to not in formats:
        advice = f"Give --to with one of: {', '.join(formats)}." if formats else "Only 12c and 13 need an export."
        raise InputError(f"{run_directory} is a run of {results['script']}. {advice}")
    target = formats[to]
    if int8 and to not in ("onnx", "sherpa"):
        raise InputError("--int8 is for onnx and sherpa. The other runtimes quantize by themselves.")
    if not importlib.util.find_spec(target.requirement.replace("-", "_")):
        raise InputError(f"--to {to} needs an extra: pip install {target.requirement}")
    model_directory = run_lookup.get_output(run_directory, "model")
    directory = out or run_directory / "exports" / (f"{to}-int8" if int8 else to)
    if out and (out.is_file() or any(out.glob("*"))):
        raise InputError(f"{out} already holds files. Choose a new or empty directory for --out.")
    exporters = importlib.import_module(target.module)
    recognizer, options = recognizers.load_processor(str(model_directory)), {"int8": True} if int8 else {}
    clips = parity_set.read_parity_set(run_directory, recognizer.language)
    expected = recognizers.load_model(recognizer, common.select_device()).transcribe(clips)
    with files.write_atomically(directory.resolve()) as temporary_directory:
        common.log(f"Converting for {target.runtime}")
        temporary_directory.mkdir()
        getattr(exporters, f"write_{to}")(recognizer, temporary_directory, **options)
        transcribe = getattr(exporters, f"load_{to}")(recognizer, temporary_directory, **options)
        actual = {clip: transcribe(clip.load()).strip() for clip in tqdm(clips, leave=False, disable=None)}
        verify_export_parity(target.runtime, clips, actual, expected)
        for card in model_directory.glob("README.md"):  # It names the base model's license.
            shutil.copy(card, temporary_directory)
    common.log(f"Saved in {directory} ({sum(path.stat().st_size for path in directory.iterdir()) / 1e6:,.0f} MB)")
