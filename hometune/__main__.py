"""The entry point of `hometune` and of `python -m hometune`."""

import importlib
import sys
from collections.abc import Sequence

from hometune import exit_codes


def dispatch(arguments: Sequence[str]) -> None:
    """Listening for keywords bypasses `cli`, which imports PyTorch."""
    if list(arguments[:1]) == ["12b"] and "--use" in arguments and not {"-h", "--help"} & set(arguments):
        importlib.import_module("hometune.keywords.listen").dispatch(arguments[1:])
    else:
        importlib.import_module("hometune.cli").dispatch(arguments)


def main() -> None:
    sys.exit(exit_codes.run_command(dispatch, sys.argv[1:]))


if __name__ == "__main__":
    main()
