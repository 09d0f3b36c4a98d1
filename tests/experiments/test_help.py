import runpy
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.mark.parametrize(
    ("command", "explanation"),
    [
        (["study.py", "multilabel"], "Runs of each method."),
        (["study.py", "digits"], "Keeps the checkpoints."),
        (["paper.py"], "Shortens the schedule."),
    ],
)
def test_help_explains_the_arguments(command, explanation, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [*command, "--help"])
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        runpy.run_path(str(EXPERIMENTS / command[0]), run_name="__main__")
    assert explanation in capsys.readouterr().out
