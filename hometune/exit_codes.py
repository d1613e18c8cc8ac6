"""Turn a command's outcome into its exit code. This module does not import PyTorch."""

import errno
import io
import os
import re
import sys
from collections.abc import Callable, Sequence


def run_command(command: Callable[[Sequence[str]], None], arguments: Sequence[str]) -> int:
    """Return 0 if `command` finished, whatever the verdict; 2 for bad input; and 130 if it was interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal encoding has every alphabet.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(arguments)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes a training.", file=sys.stderr)
        return 130
    except Exception as error:
        from hometune import common

        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            advice = "Close other programs and repeat the command, or choose a smaller --model, or --layers top."
            common.log(f"Error: the device ran out of memory. {advice}")
            return 2
        if not isinstance(error, common.InputError | OSError):
            raise
        common.log(f"Error: {error}")
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            common.log("Free some disk space; the same command then resumes.")
        return 2
    return 0
