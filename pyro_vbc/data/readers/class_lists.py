"""Reads the file that --classes names."""

from pathlib import Path

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.compression import format_suffix
from pyro_vbc.data.readers.tables import read_table
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.data.tables.cells import as_text, name_key
from pyro_vbc.errors import InputError, listing

_LAYOUT = "give a name on each line, or a table with the columns class and description"
_SEPARATORS = ",;\t|"


def read_classes(path: Path) -> list[tuple[str, str | None]]:
    """Each class and its description. The file has a name on each line, or is a table with a column class."""
    if not path.is_file():
        raise InputError(f"the list of classes {path} is no file")
    entries = _from_lines(path) if format_suffix(path) in ("", ".txt", ".csv", ".tsv") else None
    if entries is None:
        entries = _from_table(path)
    if len(entries) < 2:
        raise InputError(f"{path} names fewer than two classes: {_LAYOUT}")
    return entries


def _from_lines(path: Path) -> list[tuple[str, str | None]] | None:
    """None if the file is a table."""
    with open_text(path, encoding_of(path)) as file:
        lines = [line.strip() for line in file.read().splitlines() if line.strip()]
    first_words = {name_key(word.strip('" ')) for line in lines[:3] for word in _cells(line)}
    if "class" in first_words:
        return None
    for separator in _SEPARATORS:
        if lines and all(separator in line for line in lines):
            raise InputError(
                f"every line of {path} holds {separator!r}, and no column is headed class: {_LAYOUT}"
            )
    # A spreadsheet puts quotation marks around a name with a comma.
    is_quoted = [len(line) > 1 and line[0] == line[-1] == '"' for line in lines]
    return [
        (line[1:-1].replace('""', '"') if quoted else line, None)
        for line, quoted in zip(lines, is_quoted, strict=True)
    ]


def _cells(line: str) -> list[str]:
    return line.translate(dict.fromkeys(map(ord, _SEPARATORS), "\n")).splitlines()


def _from_table(path: Path) -> list[tuple[str, str | None]]:
    frame = read_table([path], ReadOptions(header=True, target=("class",))).frame
    columns = {name_key(name): name for name in frame}
    if "class" not in columns:
        raise InputError(f"{path} has the columns {listing(frame)}: {_LAYOUT}")
    names = map(as_text, frame[columns["class"]])
    descriptions = (
        map(as_text, frame[columns["description"]]) if "description" in columns else [""] * len(frame)
    )
    return [
        (name, description or None)
        for name, description in zip(names, descriptions, strict=True)
        if name or description
    ]
