"""Reads fastText's format: a text a line, with its labels as words such as __label__spam."""

from pathlib import Path

import pandas as pd

from pyro_vbc.data.examples import FileLayout, ReadOptions, Table
from pyro_vbc.data.readers.compression import format_suffix
from pyro_vbc.data.readers.text_files import open_text

_PREFIX = "__label__"


def is_fasttext(path: Path, encoding: str, options: ReadOptions) -> bool:
    """Texts to predict have no labels, so a model that was trained on this format expects it again."""
    if format_suffix(path) == ".csv":
        return False
    with open_text(path, encoding) as file:
        words = file.read(10_000).strip().partition("\n")[0].split()
    if any(word.startswith(_PREFIX) for word in words):
        return True
    has_header = "text" in map(str.lower, words) and len(words) <= 3
    return options.training_layout.get("fasttext", False) and format_suffix(path) != ".tsv" and not has_header


def fasttext_table(path: Path, encoding: str) -> Table:
    """The columns "text" and "label". If any line has several labels, each row has a list of them."""
    with open_text(path, encoding) as file:
        lines = {number: line.split() for number, line in enumerate(file, 1) if line.strip()}
    texts = [" ".join(word for word in words if not word.startswith(_PREFIX)) for words in lines.values()]
    labels = [
        [word.removeprefix(_PREFIX) for word in words if word.startswith(_PREFIX)] for words in lines.values()
    ]
    are_tags = any(len(tags) > 1 for tags in labels)
    frame = pd.DataFrame({"text": texts, "label": labels if are_tags else list(map("".join, labels))})
    layout = FileLayout(fasttext=True, target=["label"])
    return Table(frame.set_axis(list(lines)), stated={"text": "text"}, layout=layout)
