"""Each stated limit, from both sides, under a 4 GB cap on the process's data. It needs Linux and timm.

A case past a limit must be refused with exit status 2, and one at the limit must finish.
"""

import bz2
import gzip
import io
import lzma
import os
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from runner import RESULTS_FOLDER, run_missing

from pyro_vbc.data import limits
from pyro_vbc.settings.config import LARGEST

RESULTS = RESULTS_FOLDER / "limits.json"
CAP = 4 * 10**9
Words = list[object]


def table(folder: Path, columns: int = 4, classes: int = 2, rows: int = 60) -> Words:
    x = np.random.default_rng(0).normal(size=(rows, columns)).round(2)
    lines = [[*(f"c{i}" for i in range(columns)), "y"]]
    lines += [[*map(str, row.tolist()), f"k{i % classes}"] for i, row in enumerate(x)]
    (folder / "t.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    return ["--data", "t.csv", "--target", "y"]


def photos(folder: Path, pixels: int = 0) -> Words:
    for i in range(30):
        (folder / f"set/{i % 2}").mkdir(parents=True, exist_ok=True)
        size = (10_000, -(-pixels // 10_000)) if pixels and i == 0 else (40, 40)
        Image.new("RGB", size, (i, 200 * (i % 2), 0)).save(folder / f"set/{i % 2}/{i}.png", compress_level=1)
    return ["--data", "set"]


def sparse_rows(folder: Path, columns: int) -> Words:
    (folder / "t.svm").write_text("".join(f"{i % 2} {i + 1}:1 {columns}:{i % 3 + 1}\n" for i in range(60)))
    return ["--data", "t.svm"]


def long_cell(folder: Path, characters: int) -> Words:
    words = table(folder)
    notes = ["x" * characters, *(f"note {i}" for i in range(59))]
    pd.read_csv(folder / "t.csv").assign(note=notes).to_csv(folder / "t.csv", index=False)
    return words


def hollow_archive(folder: Path) -> Words:
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 100)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(folder / "t.npz", "w") as archive:
        archive.writestr("x.npy", buffer.getvalue())
    return ["--data", "t.npz"]


def swollen_file(folder: Path, suffix: str) -> Words:
    """A small file that unpacks to 5 GB of rows."""
    rows = b"1.5,a\n2.5,b\n" * 1_000_000
    repeats = 5 * 10**9 // len(rows)
    path = folder / f"t.csv{suffix}"
    if suffix == ".zip":
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("t.csv", "w", force_zip64=True) as file,
        ):
            for _ in range(repeats):
                file.write(rows)
    else:  # these formats allow one stream after the other
        path.write_bytes({".gz": gzip, ".bz2": bz2, ".xz": lzma}[suffix].compress(rows) * repeats)
    return ["--data", path.name, "--target", "y"]


def setting(folder: Path, value: int, name: str) -> Words:
    return [*table(folder), "--" + name.replace("_", "-"), value]


def image_size(folder: Path, side: int, encoder: str = "timm:resnet18.a1_in1k --freeze") -> Words:
    return [*photos(folder), "--image-size", side, "--encoder", *encoder.split()]


def many_classes(folder: Path, count: int) -> Words:
    return table(folder, 4, count, 2 * count)


SIZED: dict[str, tuple[Callable[[Path, int], Words], int]] = {
    "pixels": (photos, limits.MAX_PIXELS),
    "columns": (table, limits.MAX_COLUMNS),
    "sparse columns": (sparse_rows, limits.MAX_SPARSE_COLUMNS),
    "classes": (many_classes, limits.MAX_CLASSES),
    "cell": (long_cell, limits.MAX_CELL_CHARACTERS),
    "image_size": (image_size, 2048),
    **{name: (partial(setting, name=name), limit) for name, limit in (LARGEST | {"members": 256}).items()},
}


def train(write: Callable[..., Words], *size: int) -> dict[str, float]:
    """One epoch of `pyro-vbc train`, with its test and its report."""
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "pyro_vbc", "train", *write(Path(folder), *size), "--epochs", 1]
        start, cap = time.perf_counter(), partial(resource.setrlimit, resource.RLIMIT_DATA, (CAP, CAP))
        child = subprocess.Popen(list(map(str, words)), cwd=folder, preexec_fn=cap)
        _, status, usage = os.wait4(child.pid, 0)
    return {
        "status": os.waitstatus_to_exitcode(status),
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "gigabytes": usage.ru_maxrss * 1024 / 1e9,
    }


def main(only: tuple[str, ...] = (), results: Path = RESULTS) -> None:
    """
    Args:
        only: Run just the cases that start with one of these.
        results: A JSON file that keeps each finished case. What it holds is not run again.
    """
    jobs = {
        f"{side}/{name}": partial(train, write, limit + more)
        for side, more in (("past", 1), ("at", 0))
        for name, (write, limit) in SIZED.items()
    }
    jobs["at/1,024 pixels from scratch"] = partial(
        train, partial(image_size, encoder="cnn --batch-size 2"), 1024
    )
    jobs["past/2,000,000 columns"] = partial(train, partial(table, rows=3), 2_000_000)
    jobs["past/400 GB declared"] = partial(train, hollow_archive)
    for suffix in (".zip", ".gz", ".bz2", ".xz"):
        jobs[f"past/5 GB in {suffix}"] = partial(train, partial(swollen_file, suffix=suffix))
    found = run_missing({name: job for name, job in jobs.items() if name.startswith(only or "")}, results)
    print(pd.DataFrame(found).T.round(1))
