"""`hometune 12a`: the script's experiment, or its recipe on a pretrained DDPM and a user's images."""

import itertools
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hometune import common, files, hub, recipes, run_lookup, runs
from hometune.common import InputError, Report, Table
from hometune.config import Config
from hometune.data.images import read_images
from hometune.diffusion import pretrained, report
from hometune.diffusion.pretrained import script
from hometune.evaluation.results import BASE
from hometune.resources import Cost

PRETRAINED_RECIPE = script.Recipe(8, r".*conv[12]?", r"bias|norm|conv_in|conv_out", 1e-3, step_count=200, batch_size=8)
SAMPLE_COUNT = 32
MAX_HELD_OUT_COUNT = 200


def get_mirrored_views(images: Tensor) -> list[Tensor]:
    return [images, images.flip(3)]


def count_steps_in(seconds: float, initial: Any, dataset: Any, run: runs.Run) -> int:
    """Return how many steps from scratch fit in `seconds`. It is measured once, so a resumed run takes as many."""
    path, trial_steps = run.directory / "checkpoints" / "step_count.json", 40
    if not path.exists():
        start_time = time.monotonic()
        script.train_model("a timing trial", initial, dataset, script.Recipe(), replace(run.config, steps=trial_steps))
        files.write_json(path, max(1, round(trial_steps * seconds / (time.monotonic() - start_time))))
    return json.loads(path.read_bytes())


class Job:
    def __init__(self, config: Config) -> None:
        self.config, self.device, self.notes = config, common.select_device(config.device), list[str]()
        if config.data:
            self.base, self.scheduler, self.model_key = pretrained.load_ddpm(config.model, self.device)
            self.images, self.notes = read_images(config.data, self.base.network.config.sample_size, config.skip_bad)

    def summarize_inputs(self) -> tuple[list[Table], list[str]]:
        return [], self.notes

    def estimate_cost(self) -> Cost:
        """For 32 x 32 pixels."""
        return Cost(
            1.5 if self.config.data else 0.2, (30 if self.config.data else 45) / (6 if self.config.quick else 1)
        )

    def hash_inputs(self) -> str:
        return (
            common.compute_hash(self.model_key, self.images.numpy().tobytes(), self.notes) if self.config.data else ""
        )

    def train(self, run: runs.Run) -> Report:
        if not self.config.data:
            return script.run_experiment(run.get_settings(), run.staging_directory)
        config, size, feature_model = self.config, self.images.shape[-1], report.load_feature_model()
        order = torch.randperm(len(self.images), generator=torch.Generator().manual_seed(config.seed))
        held_out, images = self.images[order].tensor_split([min(MAX_HELD_OUT_COUNT, -(-len(order) // 5))])
        dataset = script.Dataset(images, torch.zeros(len(images), dtype=torch.long), get_mirrored_views, max_shift=0)

        def sample_images(model: Any) -> Tensor:
            with run.time_stage("sampling"):
                return script.sample_images(model, SAMPLE_COUNT // (4 if config.quick else 1), config.seed, size, False)

        def add_row(label: str, initial: Any, recipe: Any, **overrides: Any) -> Any:
            with run.time_stage(f"training: {label}"):
                model = script.train_model(label, initial, dataset, recipe, replace(run.get_settings(), **overrides))
            rows[label] = script.Row(sample_images(model), dataset, model.network, run.timings[f"training: {label}"])
            return model

        rows = {BASE: script.Row(sample_images(self.base), dataset)}
        batch_size = max(2, PRETRAINED_RECIPE.batch_size * 64 // max(size, 64))
        tuned, notes = (
            add_row(report.ADAPTER, self.base, replace(PRETRAINED_RECIPE, batch_size=batch_size)),
            self.notes[:],
        )
        if config.compare:
            untrained = script.create_model(self.device)
            step_count = count_steps_in(rows[report.ADAPTER].seconds, untrained, dataset, run)
            add_row("from scratch, equal time", untrained, script.Recipe(), steps=step_count, lr=None)
            notes.append(f"From scratch is the script's small U-Net, trained for {step_count} steps.")
        result = report.build_report(rows, held_out, feature_model, run.staging_directory)
        result.notes, result.details["base"] = notes + result.notes, hub.describe_model(config.model)
        script.save_adapter(tuned.network, run.staging_directory / "adapter", result.details["base"]["model"])
        common.merge_lora(tuned.network)
        pretrained.save_ddpm(tuned.network, self.scheduler, run.staging_directory / "model")
        return result


def choose_output_path(names: Sequence[str]) -> Path:
    """Return the path of the sample grid, which never overwrites a file."""
    if not names:
        return next(path for number in itertools.count(1) if not (path := Path(f"samples-{number}.png")).exists())
    if names[1:] or Path(names[0]).suffix.lower() != ".png" or Path(names[0]).exists():
        raise InputError("After the run, name at most one file: a .png that does not exist yet.")
    return Path(names[0])


def use_run(config: Config) -> None:
    (directory, results), device = (
        run_lookup.find_run(config.use[0], recipes.DIFFUSION),
        common.select_device(config.device),
    )
    path = choose_output_path(config.use[1:])
    if "base" in results:
        model, _, _ = pretrained.load_ddpm(str(run_lookup.get_output(directory, "model")), device)
        samples = script.sample_images(model, SAMPLE_COUNT, config.seed, model.network.config.sample_size, False)
    else:
        model = script.create_model(device)
        model.network.load_state_dict(pretrained.load_tensors(run_lookup.get_output(directory, "base.safetensors")))
        pretrained.load_adapter(model.network, run_lookup.get_output(directory, "adapter"))
        samples = script.sample_images(model, SAMPLE_COUNT, config.seed)
    with files.write_atomically(path) as temporary_path:
        script.plot_sample_grid(temporary_path, {"": samples}, 8)
    print(common.strip_control_characters(str(path)))
