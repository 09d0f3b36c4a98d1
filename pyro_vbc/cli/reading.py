"""Turns the flags for a file's layout into the options of the readers."""

from pyro_vbc.cli.arguments import FileFlags
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.errors import InputError


def read_options_from(args: FileFlags, target: tuple[str, ...] = ()) -> ReadOptions:
    if args.header and args.no_header:
        raise InputError("give either --header or --no-header")
    return ReadOptions(
        target,
        decimal=args.decimal,
        date_order=args.date_order or "",
        sheet=args.sheet,
        no_header=args.no_header,
        header=args.header,
        encoding=args.encoding,
        image_folder=args.images,
    )
