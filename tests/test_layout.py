"""The repository's structure: standalone scripts, one-way imports, the wheel, and the docs' examples."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, read_results, run_cli, write_noise, write_recordings, write_say_stub

from hometune import common, recipes, run_lookup

SCRIPTS = [recipes.DIFFUSION, recipes.KEYWORDS, recipes.WHISPER, recipes.PARAKEET]
TASK_PACKAGES = {"diffusion", "keywords", "whisper", "parakeet"}
REQUIREMENTS = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]


def list_imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}


def list_third_party_imports(path):
    return {name.split(".")[0] for name in list_imports(path)} - sys.stdlib_module_names


def test_root_holds_only_the_scripts_and_common_within_their_size_limits():
    assert {path.stem for path in ROOT.glob("*.py")} == {*SCRIPTS, "common"}
    limits = {ROOT / f"{name}.py": 700 for name in SCRIPTS} | {ROOT / "common.py": 850}
    limits |= dict.fromkeys(ROOT.glob("hometune/**/*.py"), 400)
    assert not [path.name for path, limit in limits.items() if len(path.read_bytes().splitlines()) > limit]


def test_requirements_are_exactly_what_the_scripts_import():
    imported = set().union(*map(list_third_party_imports, ROOT.glob("*.py"))) - {"common"}
    distributions = importlib.metadata.packages_distributions()
    assert {distributions[name][0].lower().replace("_", "-") for name in imported} == {
        line.split(">")[0] for line in REQUIREMENTS
    }
    assert set(REQUIREMENTS) <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_package_imports_point_one_way():
    forbidden = {package: TASK_PACKAGES - {package} | {"cli"} for package in TASK_PACKAGES}
    forbidden |= dict.fromkeys(["evaluation", "runs.py"], TASK_PACKAGES | {"cli"})
    forbidden["data"] = TASK_PACKAGES | {"cli", "evaluation", "runs", "recipes"}
    for path in ROOT.glob("hometune/**/*.py"):
        imported = {name.split(".")[1] for name in list_imports(path) if name.startswith("hometune.")}
        assert not imported & forbidden.get(path.relative_to(ROOT).parts[1], set()), path
    assert list_third_party_imports(ROOT / "hometune/keywords/keyword_listener.py") == {
        "numpy",
        "onnxruntime",
        "sounddevice",
    }
    assert (run_lookup.RUNS_DIRECTORY, run_lookup.MAX_FORMAT) == (common.RUNS_DIRECTORY, common.RUN_FORMAT)


def test_loading_a_script_leaves_an_applications_common_module_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "common", os)
    assert recipes.load_script.__wrapped__(recipes.KEYWORDS).common is common
    assert sys.modules["common"] is os


def run_standalone(directory, script, *flags):
    """Run a copy of `script` as on a Mac without a connection: its only voices are those of `say`."""
    for name in (f"{script}.py", "common.py"):
        shutil.copy(ROOT / name, directory)
    environment = {"PATH": str(write_say_stub(directory / "bin")), "HF_HUB_OFFLINE": "1", "HOME": str(directory)}
    command = [sys.executable, f"{script}.py", *map(str, flags)]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_runs_in_an_empty_directory(script, tmp_path, tiny_whisper_directory, tiny_parakeet_directory):
    model = tiny_parakeet_directory if script == recipes.PARAKEET else tiny_whisper_directory
    process = run_standalone(tmp_path, script, "--quick", "--steps", 2, "--model", model, "--out", "run")
    assert process.returncode == 0, process.stderr
    assert max(map(len, process.stdout.splitlines())) <= 80
    results = read_results("run")
    assert (results["format"], results["script"]) == (1, script)
    assert len(results["tables"][-1]["rows"]) >= 4
    if script == recipes.DIFFUSION:
        assert run_cli("12a", "--use", "run") == 0
    if script == recipes.PARAKEET:
        assert run_cli("13", "--use", "run", write_noise(tmp_path / "a.wav", 0)) == 0


def test_script_without_the_package_names_what_to_install(tmp_path):
    process = run_standalone(tmp_path, recipes.WHISPER, "--names", "names.txt")
    assert process.returncode == 2
    assert "--names needs the hometune package" in process.stderr


def test_script_in_the_checkout_passes_other_flags_to_the_package():
    process = subprocess.run([sys.executable, ROOT / "12a_image_style.py", "--check"], capture_output=True, text=True)
    assert "The inputs are usable." in process.stdout


def test_wheel_runs_outside_the_checkout(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "results", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "hometune"}
    (write_recordings(work, "abcdef") / "names.txt").write_text("Zorvane\n")
    command = [site / "bin" / "hometune", "12c", "--data", ".", "--names", "names.txt", "--check"]
    process = subprocess.run(
        command, cwd=work, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert "The inputs are usable." in process.stdout, process.stderr
    assert list(work.glob("results/runs/*/name_clips/001_Zorvane.wav"))


def test_docs_examples_run_and_links_resolve():
    examples = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text(encoding="utf-8")
        examples += re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", text):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                f"{page.name}: {anchor}"
            )
    standalone_examples = [example for example in examples if "RUN/" not in example]  # The tasks' tests run the others.
    assert standalone_examples
    for example in standalone_examples:
        exec(example, {})
