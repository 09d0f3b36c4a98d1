"""The `pyro-vbc` command. Nothing here imports torch until a command runs."""

import contextlib
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from pyro_vbc import __version__
from pyro_vbc.cli.arguments import COMMANDS
from pyro_vbc.errors import DataWarning, InputError, TrainingDiverged, is_out_of_memory


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 2 for a user's mistake, 1 for a failure, or 130 after Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"pyro-vbc {__version__}" if words == ["--version"] else _usage())
        return 0
    # Arrow's own allocator reserves a gigabyte at once, which counts against a limit on memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

    def command() -> None:
        if (arguments := _parse(words[0], words[1:])) is not None:
            for name, value in vars(arguments).items():
                if isinstance(value, Path):  # the shell leaves a quoted ~ alone
                    setattr(arguments, name, Path(os.path.expanduser(value)))
            _imported(f"pyro_vbc.cli.{words[0]}").run(arguments)

    return guarded(command)


def _imported(name: str) -> Any:
    """Looking for garbage among torch's objects would take a quarter of the time to start and to exit."""
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def guarded(command: Callable[[], object]) -> int:
    """Runs a command, with each warning and each expected error as one line on standard error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's is below our own
            warnings.showwarning = _show_warning
            command()
    except InputError as error:
        return _fail(str(error), 2)
    except TrainingDiverged as error:
        return _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        where, instead = (" on the GPU", "--device cpu") if "CUDA" in str(error) else ("", "fewer rows")
        advice = f"lower --batch-size, --image-size or --members, or use {instead}"
        return _fail(f"out of memory{where}: {advice}", 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        mistake = (
            FileNotFoundError | FileExistsError | PermissionError | IsADirectoryError | NotADirectoryError
        )
        return _fail(
            " ".join([str(error), *getattr(error, "__notes__", [])]), 2 if isinstance(error, mistake) else 1
        )
    except KeyboardInterrupt as error:
        return _fail(" ".join(["interrupted", *getattr(error, "__notes__", [])]), 130)
    return 0


def _usage() -> str:
    lines = [f"  {name:<11}{kind.__doc__}" for name, kind in COMMANDS.items()]
    return "\n".join(["usage: pyro-vbc COMMAND [--help]", "", *lines])


def _parse(command: str, words: list[str]) -> Any:
    """The command's arguments, or None if help was asked for and shown."""
    import tyro

    if command not in COMMANDS:
        raise InputError(f"there is no command {command!r}: choose from {', '.join(COMMANDS)}")
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.FlagCreatePairsOff,) if command != "train" else ()
            return tyro.cli(COMMANDS[command], args=words, prog=f"pyro-vbc {command}", config=config)
    except SystemExit as stop:
        if not stop.code:
            return None
    # tyro draws a box of several lines, with a title above and a pointer to the help below.
    lines = [re.sub(r"\x1b\[[\d;]*m|[│─]", "", line).strip() for line in complaint.getvalue().splitlines()]
    cause = " ".join(line for line in lines if line and line[0] not in "╭╰" and "full helptext" not in line)
    raise InputError(f"{cause} (see pyro-vbc {command} --help)")


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {' '.join(str(message).split())}", file=sys.stderr)


def _fail(message: str, status: int) -> int:
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    return status
