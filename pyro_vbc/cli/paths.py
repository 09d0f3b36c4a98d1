"""What the commands share about the files that they read and write."""

import os
from pathlib import Path

from pyro_vbc.cli.arguments import FileFlags
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.images import decode
from pyro_vbc.errors import InputError
from pyro_vbc.store import folder as store


def reading_of(args: FileFlags, target: tuple[str, ...] = ()) -> ReadOptions:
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
    """Called before the work whose result goes to `path`. It must replace no input, and no file of a run."""
    real = path.resolve()
    if path.is_dir() or not real.parent.is_dir():
        raise InputError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
        )
    if real.name.lower() in (*store.FILES, store.CHECKPOINT) and (real.parent / store.WEIGHTS).exists():
        raise InputError(f"{path} is a file of the run {real.parent}: choose another file")
    is_data = real.suffix.lower() in (*decode.SUFFIXES, ".arff", ".xml") or "-ubyte" in real.name
    for source in (os.path.expanduser(own) for own in inputs if own and path.is_file()):
        inside = is_data and real.is_relative_to(Path(source).resolve())
        if inside or (os.path.exists(source) and path.samefile(source)):
            raise InputError(f"{path} would replace the input {source}: choose another file")
