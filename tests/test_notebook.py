import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_notebook_runs_and_shows_its_table_and_pictures():
    notebook = nbformat.read(Path(__file__).parents[1] / "docs" / "swapping.ipynb", 4)
    NotebookClient(notebook, timeout=240).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("heavy-tailed" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert any("image/svg+xml" in data for data in shown) if shutil.which("dot") else "z -> y" in printed
