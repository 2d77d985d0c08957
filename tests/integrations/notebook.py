"""Runs examples/pipeline.ipynb in a real kernel."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_each_cell_twice(folder, settings):
    """What each run of a code cell printed. `settings` is code to run after the first cell."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "examples" / "pipeline.ipynb", as_version=4)
    nbformat.validate(notebook)
    first, *rest = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    sources = [first, first, settings, *(source for source in rest for _ in range(2))]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder)}
    nbclient.NotebookClient(notebook, timeout=240, startup_timeout=120).execute(
        cwd=str(folder), env=environment
    )
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
