"""Medians of interleaved runs, and peak memory."""

import ctypes
import math
import os
import re
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

Jobs = dict[str, Callable[[], object]]
Figures = dict[str, dict[str, float]]


def clock_for(device: str) -> Callable[[], float]:
    """CPU time on a CPU, which other jobs hardly move, and wall time on a GPU."""
    return time.process_time if device == "cpu" else time.perf_counter


def _cpu_clock() -> float:
    """CPU time, with that of the child processes that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def cpu_seconds(jobs: Jobs, rounds: int, budget: float = math.inf) -> dict[str, float]:
    """Each job's median CPU time, over interleaved runs. No round starts once the budget is spent."""
    times = {name: list[float]() for name in jobs}
    end = _cpu_clock() + budget
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(timeit.timeit(job, timer=_cpu_clock, number=1))
        if _cpu_clock() > end:
            break
    return {name: statistics.median(own) for name, own in times.items()}


def _status(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else float("nan")


def peak_megabytes(job: Callable[[], object], device: torch.device) -> float:
    """What the job takes beyond what was held before it. On a CPU this needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = float(torch.cuda.memory_allocated(device))
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    before = float("nan")
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
        before = _status("VmRSS")
    job()
    return _status("VmHWM") - before if before == before else before


def race(title: str, jobs: Jobs, rounds: int, device: torch.device, once: tuple[str, ...] = ()) -> Figures:
    """Prints and returns each job's time as a multiple of the first's. Jobs in `once` are too slow to repeat.

    The run that measures memory is also the warm-up, and is not timed unless it is the only one.
    """
    memory, seconds = {}, {name: list[float]() for name in jobs}

    def timed(name: str) -> None:
        start = time.perf_counter()
        jobs[name]()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds[name].append(time.perf_counter() - start)

    for name in jobs:
        memory[name] = peak_megabytes(lambda name=name: timed(name), device)  # type: ignore[misc]
    for _ in range(rounds):
        for name in jobs:
            if name not in once:
                timed(name)
    medians = {name: statistics.median(times[1:] or times) for name, times in seconds.items()}
    unit = next(iter(medians.values()))
    print(f"\n### {title}\n\n| | seconds | ratio | peak MB |\n|---|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.3f} | {median / unit:.2f} | {memory[name]:.0f} |", flush=True)
    return {
        name: {
            "seconds": round(median, 5),
            "ratio": round(median / unit, 3),
            "megabytes": round(memory[name], 1),
        }
        for name, median in medians.items()
    }
