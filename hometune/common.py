"""The scripts' common.py, importable as `hometune.common`, so that no top-level `common` is installed."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common import *  # noqa: F403
else:
    packaged_path = Path(__file__).parent / "scripts" / "common.py"
    path = packaged_path if packaged_path.exists() else Path(__file__).parents[1] / "common.py"
    spec = importlib.util.spec_from_file_location(__name__, path)
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])
