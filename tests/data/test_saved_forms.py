"""A random table in a random ordinary form gives the tensor of its clean twin, or a refusal."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import xlwt

from pyro_vbc import InputError
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.readers.sources import read_for_training, stream_for_prediction
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.schema import TableSchema

WORDS = ["red", "côte", "sky blue", "a,b", "x;y", 'say "no"', "Äpfel", "it's", '"open', '12"']
FORMATS = ["csv"] * 6 + ["tsv", "compressed", "zip", "xlsx", "xls", "parquet", "jsonl", "arff"]


def random_table(rng):
    rows, columns = int(rng.integers(25, 60)), {}
    for i in range(rng.integers(1, 5)):
        if rng.random() < 0.7:
            size, decimals = rng.choice([1, 9, 800, 50_000]), rng.choice([0, 1, 2, 3, 3])
            cells = (rng.uniform(-rng.integers(2), 1, rows) * (size + 3 * (not decimals))).round(decimals)
            columns[f"size {i}"] = np.where(rng.random(rows) < rng.choice([0, 0.1]), np.nan, cells)
        else:
            columns[f"größe_{i}"] = np.resize(rng.choice(WORDS, 3, replace=False), rows)
    if rng.random() < 0.3:
        columns["load"] = (rng.permutation(9000)[:rows] + 0.5) / 10
    if rng.random() < 0.3:
        columns["at"] = pd.to_datetime(rng.integers(1.6e9, 1.7e9, rows), unit="s", utc=True)
    return pd.DataFrame(columns | {"y": np.resize(["ripe", "green"], rows)})


def respelt(frame, rng, zone):
    """The loads with a unit, and the same instants on the clock of `zone`."""
    if "load" in frame:
        frame = frame.assign(load=frame["load"].map(rng.choice(["{} kg", "{}kg"]).format))
    if "at" in frame:
        form = rng.choice(["%Y-%m-%dT%H:%M:%S%z", "%a, %d %b %Y %H:%M:%S %z", "[%d/%b/%Y:%H:%M:%S %z]"])
        frame = frame.assign(at=frame["at"].dt.tz_convert(zone).dt.strftime(str(form)))
    return frame


def with_extras(frame, rng):
    choices = {"rooms": ["1,2", "3", "4,5"], "version": ["1.2", "1.10"], "note": ["a b", "", "c;d"]}
    extras = {name: rng.choice(cells, len(frame)) for name, cells in choices.items() if rng.random() < 0.3}
    frame = frame.assign(**extras)
    return frame[rng.permutation(frame.columns)], tuple(extras)


def write_csv(frame, rng):
    mark, grouped, fixed = rng.choice([".", ","]), rng.random() < 0.3, rng.random() < 0.3
    form = {"delimiter": rng.choice(list(",;\t|")), "lineterminator": rng.choice(["\n", "\r\n"])}
    # Between commas, 24.729 for 24729 would be the very bytes of another clean table.
    grouped = grouped and not mark == form["delimiter"] == ","
    marks = str.maketrans(".,", ",.") if mark == "," else {}

    def spelt(cell):
        if not isinstance(cell, float):
            return cell
        text = format(cell, "," * grouped + ".3f")
        return "" if np.isnan(cell) else (text if fixed else text.rstrip("0").rstrip(".")).translate(marks)

    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    with open("t.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL if rng.random() < 0.2 else csv.QUOTE_MINIMAL, **form)
        writer.writerows([list(frame), *(map(spelt, row) for row in frame.to_numpy(object))])


def write_tsv(frame, rng):
    """As a script writes it, with no quoting."""
    rows = [list(frame), *frame.astype(object).fillna("").to_numpy()]
    Path("t.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")


def write_xls(frame, rng):
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    for i, row in enumerate([list(frame), *frame.to_numpy(object)]):
        for j, cell in enumerate(row):
            if not pd.isna(cell):
                sheet.write(i, j, cell)
    book.save("t.xls")


def write_arff(frame, rng):
    def spelt(cell):
        return (
            "'" + cell.replace("'", "\\'") + "'" if isinstance(cell, str) else str(cell).replace("nan", "?")
        )

    lines = ["@relation t"]
    for name, cells in frame.items():
        kind = "numeric" if cells.dtype.kind == "f" else "{" + ",".join(map(spelt, cells.unique())) + "}"
        lines.append(f"@attribute {spelt(name)} {kind}")
    lines += ["@data", *map(rng.choice([",", ", ", "\t"]).join, frame.map(spelt).to_numpy())]
    Path("t.arff").write_text("\n".join(lines), "utf-8")


def written(frame, rng):
    writers = {
        "csv": write_csv,
        "tsv": write_tsv,
        "zip": lambda *_: frame.to_csv(
            "t.zip", index=False, compression={"method": "zip", "archive_name": "t.csv"}
        ),
        "xls": write_xls,
        "arff": write_arff,
        "xlsx": lambda *_: frame.to_excel("t.xlsx", index=False),
        "parquet": lambda *_: frame.to_parquet("t.parquet"),
        "jsonl": lambda *_: frame.to_json("t.jsonl", orient="records", lines=True),
    }
    kind = rng.choice(FORMATS)
    if kind == "compressed":
        kind = f"csv.{rng.choice(['gz', 'bz2', 'xz'])}"
        frame.to_csv(f"t.{kind}", index=False)
    else:
        writers[kind](frame, rng)
    return f"t.{kind}"


def by_name(schema, inputs):
    rows = schema.encode(inputs, Missing()).take(slice(None)).numpy()
    return pd.DataFrame(rows, columns=[field.name for field in schema.fields]).sort_index(axis=1)


def outcomes(seed):
    """Whether the training file was read, and then whether a few new rows in another form were."""
    rng = np.random.default_rng(seed)
    frame = random_table(rng)
    clean = as_inputs(frame.drop(columns="y"))
    expected = by_name(TableSchema.fit(clean), clean)
    table, extras = with_extras(respelt(frame, rng, "UTC"), rng)
    try:
        inputs = read_for_training(written(table, rng), ReadOptions(("y",), ignore=extras))[0].inputs
        found = by_name(schema := TableSchema.fit(inputs), inputs)
    except InputError:
        return [False]
    pd.testing.assert_frame_equal(found, expected, obj=f"training, seed {seed}")
    few = int(rng.choice([1, 3, 20]))
    zone = rng.choice(["UTC", "Asia/Kolkata", "America/New_York"])
    name = written(with_extras(respelt(frame[:few], rng, zone), rng)[0], rng)
    try:
        (piece,) = stream_for_prediction(name, ReadOptions(expected=tuple(c.name for c in schema.used)))
        found = by_name(schema, piece.inputs)
    except InputError:
        return [True, False]
    pd.testing.assert_frame_equal(found, expected[:few], obj=f"prediction, seed {seed}")
    return [True, True]


def test_any_ordinary_form_gives_the_clean_tensor_or_a_refusal():
    read = [outcome for seed in range(200) for outcome in outcomes(seed)]
    assert np.mean(read) > 0.85
