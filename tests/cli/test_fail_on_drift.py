import json

import numpy as np
import pytest


@pytest.mark.parametrize("has_labels", [False, True])
def test_the_exit_status_tells_drift_from_none(cli, fitted, blobs, has_labels):
    fitted.save("run")
    labels = {"y": blobs.y_test[:300]} if has_labels else {}
    np.savez("same.npz", x=blobs.x_test[:300], **labels)
    np.savez("moved.npz", x=blobs.x_test[:300] + 2, **labels)
    assert "have not drifted" in cli("evaluate", "run", "--data", "same.npz", "--fail-on-drift").out
    cli("evaluate", "run", "--data", "moved.npz", status=0)
    failed = cli("evaluate", "run", "--data", "moved.npz", "--fail-on-drift", "--json", status=3)
    figures = json.loads(failed.out)
    assert figures["drift"]["drifted"] and bool(figures["test"]) == has_labels
    assert failed.err.splitlines()[-1].startswith("error: the rows have drifted")
