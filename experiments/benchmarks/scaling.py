"""Time and peak memory of `pyro-vbc train` and `predict` as a CSV file grows. Unix only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def write_table(path: Path, rows: int) -> None:
    """Ten number columns, one of categories, and a noisy label of four classes. Written in pieces,
    since a child process starts with its parent's peak memory."""
    rng = np.random.default_rng(0)
    for start in range(0, rows, 50_000):
        x = rng.normal(size=(min(50_000, rows - start), 10))
        frame = pd.DataFrame(x.round(4), columns=[f"x{i}" for i in range(10)])
        frame["site"] = rng.choice(list("abcdefgh"), len(x))
        frame["label"] = (x[:, :4] + x[:, 4:8] * x[:, 8:9] + rng.normal(0, 0.3, (len(x), 4))).argmax(1)
        frame.to_csv(path, index=False, mode="a", header=not start)


def measured(*arguments: object) -> dict[str, int]:
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "pyro_vbc", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"pyro-vbc {arguments[0]} failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return {"seconds": round(time.perf_counter() - start), "megabytes": round(megabytes)}


def main(sizes: tuple[int, ...] = (100_000, 1_000_000), results: Path | None = None) -> None:
    """
    Args:
        sizes: Rows of the file.
        results: A JSON file for the figures.
    """
    found = {}
    for rows in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            table, run = Path(scratch, "table.csv"), Path(scratch, "run")
            write_table(table, rows)
            train = measured("train", "--data", table, "--target", "label", "--out", run)
            predict = measured("predict", run, table, "--out", Path(scratch, "out.csv"))
        found[rows] = {"train": train, "predict": predict}
        each = (f"{name} {one['seconds']} s, {one['megabytes']} MB" for name, one in found[rows].items())
        print(f"{rows:,} rows: {'; '.join(each)}", flush=True)
    if results:
        results.write_text(json.dumps(found, indent=1) + "\n")
