import os
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pyro_vbc.data.readers.named import read_named

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture
def launch():
    """Starts two ranks on loopback, with the variables that torchrun sets."""
    started = []

    def start(*command):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        for rank in "01":
            env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            started.append(
                subprocess.Popen([sys.executable, *map(str, command)], env=env, stdout=subprocess.PIPE)
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_uneven_ranks_agree_with_each_other_and_with_one_process(launch):
    ranks = launch(HERE / "two_ranks.py", "rank")
    alone = runpy.run_path(str(HERE / "two_ranks.py"))["parameters"]()
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    first, second = torch.load("rank-0.pt"), torch.load("rank-1.pt")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-5)


def test_a_killed_rank_loses_no_checkpoint_and_one_rank_writes(launch, pictures):
    np.savez("data.npz", x=pictures[0], y=pictures[1])
    script = HERE.parents[1] / "experiments" / "run_svi.py"
    command = [script, "--data", "data.npz", "--epochs", "15", "--device", "cpu", "--out", "run"]
    checkpoint, ranks = Path("run/checkpoint.safetensors"), launch(*command)
    while not checkpoint.exists() and ranks[0].poll() is None:
        time.sleep(0.01)
    ranks[1].kill()
    assert ranks[0].wait(120) != 0 and checkpoint.exists()
    ranks = launch(*command, "--resume")
    outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert b"accuracy" in outputs[0] and not outputs[1]
    assert Path("run/report.html").exists() and not checkpoint.exists()


def test_ranks_take_turns_to_download(monkeypatch):
    inside, most = [], []

    def download(*_, **__):
        inside.append(1)
        time.sleep(0.05)
        most.append(len(inside))
        inside.pop()
        return SimpleNamespace(data=np.zeros((2, 4, 4), np.uint8), targets=[0, 1])

    monkeypatch.setattr("torchvision.datasets.MNIST", download)
    with ThreadPoolExecutor(3) as pool:
        assert [len(part) for part in pool.map(read_named, ["mnist"] * 3, ["train"] * 3)] == [2, 2, 2]
    assert most == [1, 1, 1]
