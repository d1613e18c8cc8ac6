"""Fine-tune a model on your own machine, measure it on held-out data, and ship it."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hometune import common, exit_codes, precision, recipes, resources, run_lookup, runs
from hometune.config import (
    AudioConfig,
    Config,
    EvaluationConfig,
    KeywordConfig,
    ParakeetConfig,
    RecordConfig,
    SpeechConfig,
)
from hometune.evaluation import reports
from hometune.keywords import keyword_listener


class Task(NamedTuple):
    script: str
    package: str  # its `command` module has `Job` and `use_run`
    config_type: type[Config]
    model: str
    summary: str


TASKS = {
    "12a": Task(recipes.DIFFUSION, "diffusion", Config, "google/ddpm-cifar10-32", "fine-tune an image style"),
    "12b": Task(recipes.KEYWORDS, "keywords", KeywordConfig, "openai/whisper-tiny.en", "train a keyword detector"),
    "12c": Task(recipes.WHISPER, "whisper", SpeechConfig, "openai/whisper-tiny.en", "fine-tune Whisper"),
    "13": Task(recipes.PARAKEET, "parakeet", ParakeetConfig, "nvidia/parakeet-tdt-0.6b-v3", "fine-tune Parakeet"),
}
REPEATED_PATH: dict[str, Any] = {"type": Path, "metavar": "PATH", "action": "append"}


def add_task_flags(parser: argparse.ArgumentParser, task: Task) -> None:
    add = parser.add_argument
    add("--data", **REPEATED_PATH, help="your recordings or images to train on; may be repeated")
    if issubclass(task.config_type, AudioConfig):
        add("--test-data", **REPEATED_PATH, help="recordings that should improve; only tested on")
        add("--keep-data", **REPEATED_PATH, help="recordings that must not get worse; only tested on")
        default_language = task.config_type.language or "ru, or en with --names"
        add("--language", type=str.lower, help=f"language code (default: {default_language})")
    if task.config_type is KeywordConfig:
        add("--words", action="append", metavar="A,B", help="1 to 50 words or phrases of up to about 2.5 s")
        add("--wake", metavar="PHRASE", help="the words count only for a few seconds after this phrase")
        add("--reject", action="append", metavar="A,B", help="phrases that must not trigger a detection")
        add("--background", **REPEATED_PATH, help="speech, TV or music without the words; needs no transcripts")
        add("--small", action="store_true", help="a CNN of 24,000 parameters, without a pretrained encoder")
        keyword_listener.add_listening_flags(parser.add_argument_group("with --use"))
    if issubclass(task.config_type, SpeechConfig):
        add("--format", choices=["txt", "srt", "vtt", "json"], help="of the output of --use (default: txt)")
        add("--names", **REPEATED_PATH, help="a file of 1 to 200 names, each with an optional '= sounds like'")
    if task.config_type is ParakeetConfig:
        add("--previous", metavar="RUN", help="an earlier run to compare the new model with")
        add("--study", choices=["speakers", "data", "distortion", "weights"], help="an ablation; saves no model")
        weights = parser.add_mutually_exclusive_group()
        weights.add_argument("--layers", choices=["top", "all"], help="LoRA layers (default: by the base WER)")
        weights.add_argument("--full", action="store_true", help="train every weight; needs far more memory")
    add("--check", action="store_true", help="validate the inputs and print a summary; train nothing")
    add("--skip-bad", action="store_true", help="list and omit unusable inputs instead of stopping")
    add("--compare", action="store_true", help="with your own input, also train the baselines")
    add("--use", nargs="+", metavar=("RUN", "FILE"), help="apply a finished run (a directory, or 'latest')")
    common.add_shared_flags(parser, task.model)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hometune", description=__doc__)
    commands = parser.add_subparsers(dest="subcommand", required=True)
    for name, task in TASKS.items():
        add_task_flags(commands.add_parser(name, help=task.summary, description=task.summary), task)

    record = commands.add_parser("record", help="plan what each speaker reads, and open a page that records it")
    source = record.add_mutually_exclusive_group(required=True)
    source.add_argument("--names", **REPEATED_PATH, help="a names file, as for 12c and 13")
    source.add_argument("--words", action="append", metavar="A,B", help="keywords, as for 12b")
    source.add_argument("--phrases", **REPEATED_PATH, help="your own sentences, one per line")
    record.add_argument("--speakers", metavar="N|A,B", help="their number or their names, up to 12 (default: 4)")
    record.add_argument("--language", choices=["en", "ru"], help="default: en")
    record.add_argument("--model", help="put the phrases first that this model gets wrong in synthetic voices")
    record.add_argument("--out", type=Path, metavar="FILE", help="the page (default: recorder-HASH.html)")
    record.add_argument("--no-serve", action="store_true", help="only write the page")

    evaluate = commands.add_parser("eval", help="score models without training, each paired with the first")
    evaluate.add_argument("models", nargs="+", metavar="MODEL", help="a run, a release, a directory or a hub name")
    evaluate.add_argument("--test-data", **REPEATED_PATH, required=True, help="recordings that should improve")
    evaluate.add_argument("--keep-data", **REPEATED_PATH, help="recordings that must not get worse")
    evaluate.add_argument("--names", **REPEATED_PATH, help="a names file: name recall is then the target")
    evaluate.add_argument("--language", type=str.lower, help="default: the one saved with the model, or en")
    evaluate.add_argument("--skip-bad", action="store_true", help="list and omit unusable rows instead of stopping")
    evaluate.add_argument("--device", choices=["mps", "cuda", "cpu"], help="default: the first that is available")
    evaluate.add_argument("--out", type=Path, metavar="DIR", help="output directory (default: under results/runs/)")

    export = commands.add_parser("export", help="convert a model for an app's runtime, and verify it there")
    export.add_argument("run", metavar="RUN", help="a finished run's directory, or 'latest'")
    export.add_argument("--to", choices=["ct2", "ggml", "onnx", "sherpa", "mlx"], help="omit it to list those that fit")
    export.add_argument("--int8", action="store_true", help="for Parakeet: about a third of the size")
    export.add_argument("--out", type=Path, metavar="DIR", help="a new directory (default: RUN/exports/FORMAT)")

    release = commands.add_parser("release", help="publish numbered versions of a model, or install one")
    actions = release.add_subparsers(dest="action", required=True)
    publish = actions.add_parser("publish", help="add a run's model to DIR as the next version")
    publish.add_argument("run", metavar="RUN", help="a finished run's directory, or 'latest'")
    publish.add_argument("directory", type=Path, metavar="DIR")
    publish.add_argument(
        "--export", default="", metavar="FORMAT", help="publish RUN/exports/FORMAT instead of the model"
    )
    publish.add_argument("--force", action="store_true", help="publish although the verdict is not 'ship'")
    install = actions.add_parser("install", help="download and verify a version, and link it as DEST/current")
    install.add_argument("source", metavar="URL_OR_DIR")
    install.add_argument("destination", type=Path, metavar="DEST")
    install.add_argument("--version", type=lambda text: common.parse_number(int, 1, text), help="default: the newest")
    install.add_argument("--yes", action="store_true", help="do not ask")
    return parser


def run_task(task: Task, config: Config) -> None:
    """The driver of all four tasks: use a finished run, check the inputs, or train."""
    command = importlib.import_module(f"hometune.{task.package}.command")
    if config.use:
        return command.use_run(config)
    device = common.select_device(config.device)
    precision.configure_precision(device)
    job = command.Job(config)
    resources.check_memory(cost := job.estimate_cost(), device)
    if config.check:
        tables, notes = job.summarize_inputs()
        model = config.model if config.data or task.script != recipes.DIFFUSION else ""  # That one is trained here.
        tables.append(resources.describe_cost(cost, model, device))
        return reports.print_report(tables, [*notes, "The inputs are usable."])
    run_job(task.script, config, job)


def run_job(script: str, config: Config, job: runs.Job) -> None:
    with runs.open_run(script, config, job.hash_inputs()) as run:
        if not run.is_finished():
            run.finish(job.train(run))
    reports.print_results(run_lookup.read_results(run.directory))
    common.log(f"\nSaved in {run.directory}")


def dispatch(arguments: Sequence[str]) -> None:
    flags = vars(build_parser().parse_args(arguments))
    name = flags.pop("subcommand")
    values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in flags.items() if v}
    if name in TASKS:
        run_task(TASKS[name], TASKS[name].config_type(**values, command=("hometune", *arguments)))
    elif name == "eval":
        config = EvaluationConfig(**values, command=("hometune", *arguments))
        run_job("eval", config, importlib.import_module("hometune.evaluate").create_job(config))
    elif name == "record":
        importlib.import_module("hometune.recorder.command").record(RecordConfig(**values))
    elif name == "export":
        importlib.import_module("hometune.export").export_run(**flags)
    else:
        release = importlib.import_module("hometune.release")
        {"publish": release.publish_run, "install": release.install_version}[flags.pop("action")](**flags)


def main(arguments: Sequence[str]) -> int:
    return exit_codes.run_command(dispatch, arguments)
