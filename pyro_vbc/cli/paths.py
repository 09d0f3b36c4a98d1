"""What the commands share about the files that they read and write."""

import os
from pathlib import Path

from pyro_vbc.cli.arguments import FileFlags
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.images import decode
from pyro_vbc.errors import InputError
from pyro_vbc.store import folder as store


def read_options_from(args: FileFlags, target: tuple[str, ...] = ()) -> ReadOptions:
    if args.header and args.no_header:
        raise InputError("give either --header or --no-header")
    return ReadOptions(
        target,
        decimal=args.decimal,
        sheet=args.sheet,
        no_header=args.no_header,
        header=args.header,
        encoding=args.encoding,
        image_folder=args.images,
    )


def check_output(path: Path, *inputs: str | Path | None) -> None:
    """Refuses an output file that cannot be written, or that would replace an input or a file of a run.

    Call this before the work whose result goes to `path`.
    """
    resolved = path.resolve()
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not resolved.parent.is_dir():
        raise InputError(f"cannot write {path}: its folder does not exist")
    is_in_run = (resolved.parent / store.WEIGHTS).exists()
    if is_in_run and resolved.name.lower() in (*store.FILES, store.CHECKPOINT):
        raise InputError(f"{path} is a file of the run {resolved.parent}: choose another file")
    if not path.is_file():
        return
    # An input may be a folder. Only the files in it that a reader would open count as input.
    is_data_file = resolved.suffix.lower() in (*decode.SUFFIXES, ".arff", ".xml") or "-ubyte" in resolved.name
    for source in map(os.path.expanduser, filter(None, inputs)):
        is_inside_source = is_data_file and resolved.is_relative_to(Path(source).resolve())
        if is_inside_source or (os.path.exists(source) and path.samefile(source)):
            raise InputError(f"{path} would replace the input {source}: choose another file")
