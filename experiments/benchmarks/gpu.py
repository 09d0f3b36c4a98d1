"""On a GPU: the CUDA tests, a timed CIFAR-10 run and the benchmark. It needs the `test` extra.

It is sized for ten minutes. The result file is written after each part, so a stopped run keeps what it has.
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from studies import small_images

from benchmarks import speed as benchmark
from pyro_vbc.settings.config import Config
from pyro_vbc.utils.devices import pick_device
from pyro_vbc.utils.files import to_json, write_whole

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "experiments" / "results" / "gpu.json"


def cuda_tests() -> dict[str, int]:
    command = [sys.executable, "-m", "pytest", "-q", "--color=no", "tests/cuda"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", done.stdout.strip().rpartition("\n")[2])
    return {"status": done.returncode} | {outcome: int(count) for count, outcome in counts}


def main(data: str = "cifar10", scale: float = 4.0, results: Path = RESULTS) -> None:
    """
    Args:
        data: CIFAR-10, or a local copy of it.
        scale: Multiplies the benchmark's rows.
        results: The JSON file to write.
    """
    device, start = pick_device("cuda"), time.perf_counter()
    found: dict[str, Any] = {"gpu": torch.cuda.get_device_name(device), "torch": torch.__version__}
    parts: dict[str, Callable[[], object]] = {
        "tests": cuda_tests,
        "cifar10": partial(small_images.measured, data, Config(device="cuda")),
        **{job: partial(benchmark.measured, job, device, 3, scale) for job in benchmark.ALL},
    }
    for name, part in parts.items():
        found |= {name: part(), "scale": scale, "seconds": round(time.perf_counter() - start)}
        write_whole(results, to_json(found).encode())
    if found["tests"]["status"]:
        sys.exit("error: the CUDA tests failed")
