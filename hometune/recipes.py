"""Loads the numbered scripts, which own the recipes. Their names are not valid in an import statement."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from hometune import common

SCRIPT_DIRECTORY = Path(common.__file__).parent
DIFFUSION, KEYWORDS = "12a_image_style", "12b_keyword_spotting"
WHISPER, PARAKEET = "12c_whisper_names", "13_parakeet_finetune"


@functools.cache
def load_script(name: str) -> Any:
    """Import a script. Its `import common` gets `hometune.common`, even if the application has a `common` too."""
    spec = importlib.util.spec_from_file_location(f"hometune.scripts.{name}", SCRIPT_DIRECTORY / f"{name}.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    shadowed, sys.modules["common"] = sys.modules.get("common"), common
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules["common"]
        if shadowed:
            sys.modules["common"] = shadowed
    return module
