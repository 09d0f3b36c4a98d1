"""How many CPU threads a piece of work gets.

torch's threads spin while they wait for each other. On small work, or on cores that other programs use, they
burn many times the CPU time of one thread. So work gets fewer threads than the user's setting, never more,
and that setting is put back afterwards.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import joblib
import torch
from threadpoolctl import threadpool_limits

_WORK_PER_THREAD = 1 << 25
"""A batch gets one thread for each this many multiply-adds, which take about a millisecond."""
_LOOKS = 3
_PROC = Path("/proc")


class _Limits:
    """The limits in force. torch has a count for each thread, which starts as the count last set by any."""

    def __init__(self, is_forked: bool = False) -> None:
        self.is_forked = is_forked
        self.lock = threading.RLock()
        self.stacks: dict[int, list[object]] = {}
        """For each thread that is inside a limit, a token for each of its nested limits."""
        self.users_count = 1

    def users_setting(self) -> int:
        with self.lock:
            return self.users_count if self.stacks else torch.get_num_threads()

    @contextmanager
    def at(self, count: int) -> Iterator[None]:
        thread = threading.get_ident()
        token = object()
        with self.lock:
            self.users_count = self.users_setting()
            current = torch.get_num_threads()
            # A new thread may have started from another thread's limit, and must not keep it.
            previous = current if thread in self.stacks else self.users_count
            stack = self.stacks.setdefault(thread, [])
            stack.append(token)
            torch.set_num_threads(count)
        try:
            yield
        finally:
            with self.lock:
                # A generator that was left unfinished may be closed after the limit around it has ended.
                if token in stack:
                    del stack[stack.index(token) :]
                    torch.set_num_threads(previous)
                    if not stack:
                        del self.stacks[thread]


_limits = _Limits()


def _after_fork() -> None:
    global _limits
    _limits = _Limits(is_forked=True)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def safe_after_fork() -> Iterator[None]:
    """One thread in a forked process. There, OpenMP would wait for ever for its parent's threads."""
    with _limits.at(1) if _limits.is_forked else nullcontext():
        yield


@contextmanager
def threads_for(work: float) -> Iterator[None]:
    """Limits torch's threads to those that batches of `work` multiply-adds can use."""
    with _limits.at(thread_count(work)):
        yield


@contextmanager
def threads_for_fitting(work: float = math.inf) -> Iterator[None]:
    """As `threads_for`. Where torch gets one thread, so do NumPy and SciPy, whose threads spin too."""
    count = thread_count(work)
    with _limits.at(count), threadpool_limits(1, "blas") if count == 1 else nullcontext():
        yield


def thread_count(work: float) -> int:
    """The threads for batches of `work` multiply-adds, from 1 to the user's setting."""
    count = int(min(_limits.users_setting(), work / _WORK_PER_THREAD))
    if count <= 1 or _limits.is_forked:
        return 1
    # Rounding depends on the number of threads. So a user who has fixed it can repeat a fit under any load.
    if "OMP_NUM_THREADS" in os.environ:
        return count
    return min(count, free_cores())


def free_cores() -> int:
    """The cores that this process may use, or fewer if other programs leave fewer idle right now.

    Only Linux tells that. On two busy cores, a CNN trains eight times as long with two threads as with one.
    """
    cores = joblib.cpu_count()
    with suppress(OSError, ValueError, IndexError):
        # One look may catch a task that runs for an instant, or one of our own threads as it falls asleep.
        for _ in range(_LOOKS):
            idle = (os.cpu_count() or 1) - _running_elsewhere()
            if idle >= cores:
                return cores
        cores = idle
    return max(1, cores)


def _running_elsewhere() -> int:
    """How many threads of other processes are running or ready to run."""
    running = int((_PROC / "loadavg").read_text().split()[3].partition("/")[0])
    stats = [path.read_bytes() for path in _PROC.glob("self/task/*/stat")]
    return running - sum(stat.rpartition(b")")[2].split()[0] == b"R" for stat in stats)
