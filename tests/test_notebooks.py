"""The notebooks run, and are stored with their output. `python -m tests.test_notebooks` regenerates it."""

import sys
from pathlib import Path

import nbformat
import pytest

from tests.notebook_client import RearmingNotebookClient

NOTEBOOKS = sorted(Path(__file__).resolve().parents[1].glob("notebooks/*.ipynb"))


def execute_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    settings = {"timeout": 600, "record_timing": False}
    return RearmingNotebookClient(notebook, resources={"metadata": {"path": path.parent}}, **settings).execute()


def list_output_types(notebook):
    """Return each cell's image and HTML MIME types. Progress bars and compilation notices vary between runs."""
    outputs = (cell.get("outputs", []) for cell in notebook.cells)
    return [
        {
            mime_type
            for output in cell_outputs
            for mime_type in output.get("data", ())
            if mime_type in ("image/png", "text/html")
        }
        for cell_outputs in outputs
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_produces_the_stored_output_types(path):
    stored = list_output_types(nbformat.read(path, as_version=4))
    assert any(stored)
    assert list_output_types(execute_notebook(path)) == stored


def is_transient_output(output):
    is_progress_bar = (
        "application/vnd.jupyter.widget-view+json" in output.get("data", ()) and output.output_type == "display_data"
    )
    return is_progress_bar or output.get("name") == "stderr"


if __name__ == "__main__":
    for path in [Path(name).resolve() for name in sys.argv[1:]] or NOTEBOOKS:
        notebook = execute_notebook(path)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if not is_transient_output(output)]
        notebook.metadata.pop("widgets", None)
        nbformat.write(notebook, path)
