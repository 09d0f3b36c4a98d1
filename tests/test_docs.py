import re
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import results_page

from pyro_vbc import VBClassifier

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_example(name):
    return runpy.run_path(str(ROOT / "docs" / "examples" / name), run_name="__main__")


def test_the_readme_example_runs():
    (code,) = python_blocks(ROOT / "README.md")
    names = {}
    exec(code, names)
    assert names["clf"].score(names["X_new"], names["y_new"]) > 0.95


def test_the_tutorial_runs_and_shows_what_it_says(capsys):
    """The printed figures vary between machines, so this checks the claims that the prose makes of them."""
    names = {}
    for code in python_blocks(ROOT / "docs" / "tutorial.md"):
        exec(code, names)
    accepted, checked = names["answers"].accept, names["checked"]
    assert accepted.mean() > 0.5 and names["wrong"][accepted].mean() <= 0.02
    assert checked.accept.tolist() == [True, False, False] and checked.confidence.min() > 0.9
    *_, unusual_columns, no_drift, drift, same_after_loading = capsys.readouterr().out.splitlines()
    assert "mean texture" in unusual_columns and "mean area" in unusual_columns
    assert no_drift == "False []" and drift.startswith("True") and "mean area" in drift
    assert same_after_loading == "True"


def test_the_digits_example_draws_its_picture(monkeypatch):
    # Four members in place of the default 16 keep the test short.
    monkeypatch.setattr("pyro_vbc.VBClassifier", partial(VBClassifier, members=4))
    monkeypatch.setattr("sys.argv", ["automate_digits.py", "picture.png"])
    shares = run_example("automate_digits.py")["shares"]
    known, beside_new, new, new_alone, too_large = shares["Sent to a person"]
    assert max(known, beside_new) < 0.2 and shares["Automated, wrong"].iloc[:2].max() <= 0.02
    assert new_alone < 0.9 < new and too_large == 1
    assert Path("picture.png").exists()


def test_the_triage_example_keeps_its_bound_when_a_class_arrives(monkeypatch):
    # One small network in place of an ensemble keeps the test short.
    monkeypatch.setattr("pyro_vbc.VBClassifier", partial(VBClassifier, encoder="mlp", members=1, epochs=15))
    monkeypatch.setattr("sys.argv", ["triage_digits.py", "picture.png"])
    weeks = run_example("triage_digits.py")["weeks"]
    assert weeks["errors"].max() < 0.05 and weeks["people"].iloc[-1] < 0.6 and Path("picture.png").exists()


def test_the_example_of_an_own_guide():
    assert run_example("own_guide.py")["table"].loc["heavy-tailed", "accuracy"] > 0.9


def test_the_example_of_label_sets():
    p_dark = run_example("label_sets.py")["p_dark"].mean()
    assert p_dark["if not strong"] < p_dark["nothing known"] < p_dark["if strong"]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_example_of_the_plates_draws_the_models_picture(monkeypatch):
    monkeypatch.setattr("sys.argv", ["draw_plates.py", "picture.png"])
    assert len(run_example("draw_plates.py")["pictures"]) == 3 and Path("picture.png").exists()


def test_the_tables_are_those_of_the_result_files():
    made = results_page.tables()
    for page in PAGES:
        text = page.read_text("utf-8")
        assert results_page.filled(text, made) == text, f"{page.name}: run experiments/results_page.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
