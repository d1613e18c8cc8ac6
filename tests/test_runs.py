"""Run directories, the cache, checkpoints and model downloads."""

import csv
import dataclasses
import errno
import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
import torch
from helpers import ROOT

from hometune import cache, checkpoints, cli, common, exit_codes, hub, resources, run_lookup, runs
from hometune.common import InputError
from hometune.config import Config
from hometune.evaluation import reports


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMETUNE_CACHE", str(tmp_path))
    return tmp_path / "entries"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"X" + data[1:]])
def test_damaged_cache_entry_is_recomputed(cache_directory, damage):
    key = common.compute_hash("a")
    cache.fetch_bytes(key, lambda: b"first")
    assert cache.fetch_bytes(key, lambda: b"second") == b"first"
    (cache_directory / key).write_bytes(damage((cache_directory / key).read_bytes()))
    assert cache.fetch_bytes(key, lambda: b"second") == b"second"


def test_cache_stays_within_its_limit_under_concurrent_writers(cache_directory, monkeypatch):
    monkeypatch.setenv("HOMETUNE_CACHE_GB", "0.0001")
    monkeypatch.setattr(cache, "_bytes_until_eviction", 0)
    cache_directory.mkdir()
    (cache_directory / "notes.txt").write_text("not an entry")
    os.utime(cache_directory / "notes.txt", (0, 0))

    def round_trips(index):
        data = bytes([index % 250]) * 1000
        return cache.fetch_bytes(common.compute_hash(index % 250), lambda: data) == data

    assert all(ThreadPoolExecutor(4).map(round_trips, range(1000)))
    assert 50_000 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 105_000
    assert (cache_directory / "notes.txt").exists()


@pytest.fixture
def run_stub_task(monkeypatch):
    """Return a function that runs a trivial task through the driver, and tells whether it trained."""
    trained = []

    def train(run):
        trained.append(run)
        (run.staging_directory / "model").mkdir()
        return common.Report([common.Table("T", ["a"], [["[bold]<b>|x"]])], {})

    job = SimpleNamespace(hash_inputs=lambda: "", estimate_cost=lambda: resources.Cost(0, 0), train=train)

    def run_task(**options):
        trained.clear()
        command = SimpleNamespace(Job=lambda config: job)
        monkeypatch.setattr(cli, "importlib", SimpleNamespace(import_module=lambda name: command))
        cli.run_task(cli.TASKS["12a"], Config(**options))
        return bool(trained)

    return run_task


def test_finished_run_is_reprinted_with_its_text_intact(tmp_path, run_stub_task, capsys):
    assert [run_stub_task(out=tmp_path), run_stub_task(out=tmp_path)] == [True, False]
    assert capsys.readouterr().out.count("[bold]<b>|x") == 2
    assert r"| \[bold\]\<b\>\|x |" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_run_with_a_deleted_model_is_trained_again(tmp_path, run_stub_task):
    run_stub_task(out=tmp_path)
    (tmp_path / "model").rmdir()
    assert run_stub_task(out=tmp_path)
    assert (tmp_path / "model").exists()


def test_latest_is_the_run_that_was_requested_last(run_stub_task):
    for seed in (1, 2, 1):
        run_stub_task(seed=seed)
    assert run_lookup.find_run("latest")[1]["seed"] == 1


def test_other_runs_and_other_files_are_never_overwritten(tmp_path, run_stub_task):
    run_stub_task(out=tmp_path / "run")
    with pytest.raises(InputError, match="other settings"):
        run_stub_task(out=tmp_path / "run", seed=1)
    with pytest.raises(InputError, match="other files"):
        run_stub_task(out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_locked_directory_is_refused(tmp_path, run_stub_task):
    with runs.open_run("12a_image_style", Config(out=tmp_path), "") as run:
        with pytest.raises(InputError, match="Another process"):
            run_stub_task(out=tmp_path)
        run.finish(common.Report([], {}))


@pytest.mark.parametrize("edited", ["common.py", "hometune/data/splits.py", "hometune/data/phrases/en/general.txt"])
def test_run_id_covers_the_scripts_and_the_whole_package(monkeypatch, edited):
    run_id, compute_sha256 = runs.compute_run_id("", Config(), ""), runs.files.compute_sha256
    monkeypatch.setattr(
        runs.files, "compute_sha256", lambda path: "" if path == ROOT / edited else compute_sha256(path)
    )
    assert runs.compute_run_id("", Config(), "") != run_id


def test_formulas_stay_text_in_a_spreadsheet():
    reports.write_csv(Path("a.csv"), [["=1+1"], ["@x"], ["plain"]])
    with open("a.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["'=1+1"], ["'@x"], ["plain"]]


def train_convolution(directory, inject_fault=lambda step, loss: loss):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    settings = dataclasses.replace(Config(), resume=functools.partial(checkpoints.resume_steps, Path(directory)))
    for step in common.iterate_steps("test", optimizer, 12, settings):
        inject_fault(step, model(torch.randn(2, 3, 4, 4)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.weight


@pytest.mark.parametrize(
    ("error", "exit_code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "full"), 2), (None, 2)]
)
def test_training_resumes_exactly_after_an_interrupt_a_full_disk_or_divergence(monkeypatch, error, exit_code):
    def inject_fault(step, loss):
        if step == 7 and error:
            raise error
        return loss * float("nan") if step == 7 else loss

    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    assert exit_codes.run_command(lambda _: train_convolution("resumed", inject_fault), []) == exit_code
    steps = []
    weight = train_convolution("resumed", lambda step, loss: steps.append(step) or loss)
    assert steps == [7, 8, 9, 10, 11]
    assert torch.equal(weight, train_convolution("uninterrupted"))


def test_partial_download_is_completed_and_a_lost_connection_is_reported(tmp_path, monkeypatch, whisper):
    repository = hub.download_files(whisper.name, hub.CONFIG_PATTERNS).parents[1]
    shutil.copytree(
        repository,
        tmp_path / repository.name,
        ignore=shutil.ignore_patterns("blobs", "*.safetensors", "tokenizer.json"),
    )
    download = functools.partial(huggingface_hub.snapshot_download, cache_dir=tmp_path)

    def fail_online(name, local_files_only=False, **options):
        if not local_files_only:
            raise httpx2.ReadError("connection reset")
        return download(name, local_files_only=True, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail_online)
    with pytest.raises(InputError, match="download failed"):
        hub.download_files(whisper.name, hub.CONFIG_PATTERNS)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (hub.download_files(whisper.name, hub.CONFIG_PATTERNS) / "tokenizer.json").exists()


def test_license_comes_from_the_model_card_and_survives_fine_tuning(tmp_path):
    Path("README.md").write_text("---\nlanguage:\n- en\nlicense: mit\n---\nlicense: other\n")
    base = hub.describe_model(str(tmp_path))
    reports.write_model_card(tmp_path, common.Report([], {}, details={"base": base}), {})
    assert hub.describe_model(str(tmp_path)) == base == {"model": tmp_path.name, "licence": "mit"}


@pytest.mark.parametrize(
    ("task", "file_name", "changes", "message"),
    [
        ("12c", "generation_config.json", {"no_timestamps_token_id": None}, "outdated"),
        ("12c", "config.json", {"model_type": "bert"}, "expected 'whisper'"),
        ("13", "config.json", {"blank_token_id": 9000}, "blank_token_id 9000"),
    ],
)
def test_check_refuses_a_model_that_would_crash_later(
    task, file_name, changes, message, tiny_whisper_directory, tiny_parakeet_directory, capsys
):
    path = Path(
        shutil.copytree(tiny_whisper_directory if task == "12c" else tiny_parakeet_directory, "model"), file_name
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert cli.main([task, "--model", "model", "--check"]) == 2
    assert message in capsys.readouterr().err
