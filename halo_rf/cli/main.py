"""The entry point of `halo-rf`. Help and an unknown command import no third-party library."""

import atexit
import gc
import io
import logging
import os
import sys
from difflib import get_close_matches
from pathlib import Path

from halo_rf.cli.help import COMMANDS, format_command_help, format_overview


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("--help", "-h", "help"):
        print(format_overview())
    elif command == "--version":
        from importlib.metadata import version

        print(f"halo-rf {version('halo-rf')}")
    elif command not in COMMANDS:
        matches = get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(COMMANDS)}."
        sys.exit(f"Error: there is no command {command!r}. {hint}")
    elif "--help" in arguments or "-h" in arguments:
        print(format_command_help(command))
    else:
        _configure_process()
        from halo_rf.cli.launch import launch_command

        sys.exit(launch_command(command, arguments))


def _configure_process() -> None:
    """Set process-wide state, which the Python API must not change."""
    # halo_rf runs one thread per core, so BLAS threads would oversubscribe the cores.
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Imports allocate a million long-lived objects, which the garbage collector would scan
    # repeatedly, and once more at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)

    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character, such as σ
        sys.stdout.reconfigure(errors="backslashreplace")
    # Workers start with `python -m`, where a user's random.py would shadow the standard module.
    if Path(__file__).resolve().parents[2] != Path.cwd():
        os.environ["PYTHONSAFEPATH"] = "1"
    # Matplotlib logs a warning if the home directory is read-only, but works regardless.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
