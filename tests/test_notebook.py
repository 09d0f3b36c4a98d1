import re
import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "docs" / "swapping.ipynb"


def test_the_saved_outputs_have_no_warnings_paths_or_times():
    cells = [cell for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count and "execution" not in cell.metadata for cell in cells)
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(^|\s)/\w+/|\d\d:\d\d:\d\d", text)


def test_the_notebook_runs_and_shows_its_table_and_pictures():
    notebook = nbformat.read(NOTEBOOK, 4)
    NotebookClient(notebook, timeout=240).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("heavy-tailed" in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert any("image/svg+xml" in data for data in shown) if shutil.which("dot") else "z -> y" in printed
