"""Times a default fit in a new process. It uses only the public interface, so any release can be timed."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PROGRAM = """
import json, sys, time
import numpy as np, pandas as pd
from pyro_vbc import VBClassifier

x, y = pd.read_pickle(sys.argv[1])
# Imports are not part of a fit, so a tiny one goes first.
VBClassifier(epochs=1, device="cpu").fit(np.eye(40), np.eye(2)[np.arange(40) % 2])
times = [time.process_time()]
after_epoch = [lambda row: times.append(time.process_time())]
VBClassifier(epochs=json.loads(sys.argv[2]), device="cpu", callbacks=after_epoch).fit(x, y)
end = time.process_time()
print(json.dumps({"fit": end - times[0], "calibration": end - times[-1]}))
"""


def timed_fit(
    data: Path, code: Path, environment: Mapping[str, str], epochs: int | None = None
) -> dict[str, float]:
    """The CPU seconds of the whole fit, and of all that follows its last epoch.

    `data` is a pickle of x and y, and `code` a checkout of pyro-vbc.
    """
    words = [sys.executable, "-W", "ignore", "-c", _PROGRAM, str(data), json.dumps(epochs)]
    # With -c, Python imports from its working folder first.
    output = subprocess.run(words, cwd=code, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)
