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
from types import ModuleType
from typing import Any

from pyro_vbc import __version__
from pyro_vbc.cli.arguments import COMMANDS, ModelFlags
from pyro_vbc.data.readers.compression import with_archive_names
from pyro_vbc.errors import DataWarning, DriftFound, InputError, TrainingDiverged, is_out_of_memory

_PATH_MISTAKES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
"""The errors of the operating system that count as a user's mistake."""
_COLOURS_AND_FRAMES = re.compile(r"\x1b\[[\d;]*m|[\u2500-\u257f]")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line. Returns 0, or 1 for a failure, 2 for a mistake, 3 for drift, 130 after Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["triage"]:  # its commands have two words
        words = [" ".join(words[:2]), *words[2:]] if words[1:2] not in ([], ["-h"], ["--help"]) else []
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"pyro-vbc {__version__}" if words == ["--version"] else _usage())
        return 0
    # Arrow's own allocator reserves a gigabyte at once, which counts against a limit on memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    return guarded(lambda: _run(words[0], words[1:]))


def _run(command: str, words: list[str]) -> None:
    arguments = _parse(command, words)
    if arguments is None:
        return
    for name, value in vars(arguments).items():
        if isinstance(value, Path):  # the shell leaves a quoted ~ alone
            setattr(arguments, name, Path(os.path.expanduser(value)))
    _import_without_gc(f"pyro_vbc.cli.{command.split()[0]}").run(arguments)


def _import_without_gc(module: str) -> ModuleType:
    """Imports a module, and hides the objects that the import makes from the garbage collector.

    Looking for garbage among torch's objects would take a quarter of the time to start and to exit.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def guarded(command: Callable[[], object]) -> int:
    """Runs a command, and returns the exit status.

    Each warning and each expected error becomes one line on standard error.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            # Pillow's limit on the size of an image is below our own.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            warnings.showwarning = _show_warning
            command()
    except InputError as error:
        return _fail(str(error), 2)
    except DriftFound as error:
        return _fail(str(error), 3)
    except TrainingDiverged as error:
        return _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(_out_of_memory_message(error), 1)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        status = 2 if isinstance(error, _PATH_MISTAKES) else 1
        return _fail(_with_notes(str(error), error), status)
    except KeyboardInterrupt as error:
        return _fail(_with_notes("interrupted", error), 130)
    return 0


def _out_of_memory_message(error: BaseException) -> str:
    advice = "lower --batch-size, --image-size or --members"
    if "CUDA" in str(error):
        return f"out of memory on the GPU: {advice}, or use --device cpu"
    return f"out of memory: {advice}, or use fewer rows"


def _with_notes(message: str, error: BaseException) -> str:
    """The message, followed by whatever `error.add_note` was given."""
    return " ".join([message, *getattr(error, "__notes__", [])])


def _usage() -> str:
    lines = [f"  {command:<16}{flags.__doc__}" for command, flags in COMMANDS.items()]
    return "\n".join(["usage: pyro-vbc COMMAND [--help]", "", *lines])


def _parse(command: str, words: list[str]) -> Any:
    """The command's arguments, or None if help was asked for and shown."""
    import tyro

    if command not in COMMANDS:
        raise InputError(f"there is no command {command!r}: choose from {', '.join(COMMANDS)}")
    # Only the model's switches may be on by default, and so need a --no- form.
    markers = () if issubclass(COMMANDS[command], ModelFlags) else (tyro.conf.FlagCreatePairsOff,)
    tyro_error = io.StringIO()
    try:
        with contextlib.redirect_stderr(tyro_error):
            return tyro.cli(COMMANDS[command], args=words, prog=f"pyro-vbc {command}", config=markers)
    except SystemExit as stop:
        if not stop.code:
            return None
    _title, _, message = tyro_error.getvalue().partition("\n")
    raise InputError(_COLOURS_AND_FRAMES.sub("", message))


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {_as_shown(str(message))}", file=sys.stderr)


def _fail(message: str, status: int) -> int:
    print(f"error: {_as_shown(message)}", file=sys.stderr)
    return status


def _as_shown(message: str) -> str:
    """The message on one line, with unpacked files named by their archive."""
    return " ".join(with_archive_names(message).split())
