"""Damages small files at random, and reads them for training and prediction. Only InputError may come out."""

import contextlib
import json
import random
import re
import sys
from pathlib import Path

import pytest

from pyro_vbc import InputError
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training, stream_for_prediction
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.predictor.predictor import Predictor, TrainingLabels
from pyro_vbc.settings.config import Config
from pyro_vbc.store.provenance import read_options_for

ROWS = [
    (i * 1.25, f"2024-03-{i + 1:02}", ["north", "côte", "NA"][i % 3], ["ripe", "green"][i % 2])
    for i in range(24)
]
NAMES = ("width", "day", "region", "y")
ARFF = "@attribute width numeric\n@attribute 'a region' {north,côte,NA}\n@attribute y {0,1}\n"
WORDS = [*"0.-+eE%$?<#:/٣²İ\0", "", "1e999", "nan", "inf", "9" * 30, "#N/A", "null", "T25:00", "+99:99"]
SPLINTERS = [
    *WORDS,
    *",;\t|\"'\\{}[]@ \n\r\ufeff",
    *("1.234,5", "sep=;\n", "@data\n", "-C -9", "qid:1", "@attribute ", " relational", " date", "Unnamed: 0"),
]


def delimited(separator: str) -> str:
    return "".join(separator.join(map(str, row)) + "\n" for row in (NAMES, *ROWS))


ODD_COLUMNS = "load\tlength\tsent\tvector\turl\ty\n-\ts\t\t\t\t\n" + "".join(
    f"{i * 1.5} kg\t{i + 20}:05\t{i + 1} Mar 2024 10:{i:02} +0900\t[{i}, 0.5, 1]\t"
    f"x.example/{row[3]}/{'ab' * i}\t{row[3]}\n"
    for i, row in enumerate(ROWS)
)
TASKS = [
    {
        "data": {"width": row[0]},
        "annotations": [{"result": [{"from_name": "y", "value": {"choices": [row[3]]}}]}],
    }
    for row in ROWS
]

FILES = [
    ("t.tsv", ODD_COLUMNS),
    ("t.tsv", ODD_COLUMNS + "99\t\t\t\t\tTotal\n"),
    ("t.json", json.dumps(TASKS)),
    ("t.ft", "".join(f"__label__{row[3]} a {row[2]} day {row[1]}\n" for row in ROWS)),
    ("t.csv", delimited(",")),
    ("t.csv", "Harvest;;;\r\n\r\n" + delimited(";").replace(".", ",")),
    ("t.csv", delimited(",").replace("ripe", "\"['red', 'soft']\"").replace("green", "['firm']")),
    ("t.tsv", delimited("\t").replace("ripe", "red|soft")),
    ("t.txt", delimited(" ")),
    ("t.jsonl", "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS)),
    ("t.svm", "".join(f"{i % 2} 1:{row[0]} {i + 2}:1 # row\n" for i, row in enumerate(ROWS))),
    ("t.arff", f"@relation r\n{ARFF}@data\n" + "".join(f"{r[0]},'{r[2]}',{len(r[3]) % 2}\n" for r in ROWS)),
    (
        "t.arff",
        f"@relation 'r: -C -2'\n{ARFF}@attribute z {{0,1}}\n@data\n"
        + "".join(f"{{0 {row[0]},1 {row[2]},{2 + i % 2} 1}}, {{2}}\n" for i, row in enumerate(ROWS)),
    ),
]


def damaged(text: str, rng: random.Random) -> bytes:
    """Either some words are changed, which mostly keeps the layout, or some bytes."""
    if rng.random() < 0.6:
        share, splinter = rng.choice([0.01, 0.03, 0.2]), rng.choice(WORDS)
        forms = [splinter, splinter + r"\g<0>", r"\g<0>" + splinter]
        return re.sub(
            r"[\w.]+", lambda word: word.expand(rng.choice(forms)) if rng.random() < share else word[0], text
        ).encode()
    data = text.encode(rng.choice(["utf-8"] * 6 + ["cp1252", "utf-16"]))
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        at = int(len(data) * rng.random() ** 2)  # mostly near the header
        insert = rng.choice([rng.choice(SPLINTERS).encode()] * 4 + [rng.randbytes(1), data[at // 2 : at]])
        data = data[:at] + insert + data[at + rng.choice([0, 0, 0, 1, 1, 4, 40, len(data)]) :]
    return data


def read(folder: Path, rng: random.Random) -> None:
    name, text = rng.choice(FILES)
    path = folder / name
    path.write_bytes(rng.choice([damaged(text, rng), text.encode()]))
    names_its_labels = name in ("t.svm", "t.ft") or "-C" in text
    examples, _ = read_for_training(str(path), ReadOptions(() if names_its_labels else ("y",)))
    fit = prepare(screen(examples, Config()), Config(members=1, device="cpu"))
    predictor = Predictor(fit.engine, fit.summary, TrainingLabels(), fit.data.split, fit.record)
    path.write_bytes(damaged(text, rng))
    for piece in stream_for_prediction(str(path), read_options_for(predictor, ReadOptions())):
        predictor.schema.encode(piece.inputs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(100 * n, marks=pytest.mark.slow) for n in range(1, 60))]
)
def test_a_damaged_file_is_read_or_refused(tmp_path, first_seed):
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed, file=sys.stderr)
        with contextlib.suppress(InputError):
            read(tmp_path, random.Random(seed))
