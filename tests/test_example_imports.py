"""People copy the examples, so an example may import only what `api.txt` promises to keep."""

import ast
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path for path in (ROOT / "examples").iterdir() if path.suffix in (".py", ".ipynb"))
RECORDED = [line.partition("(")[0] for line in (ROOT / "tests/api.txt").read_text("utf-8").splitlines()]


def source_of(path):
    if path.suffix == ".py":
        return path.read_text("utf-8")
    cells = json.loads(path.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def imported_names(source):
    """What the source imports from pipehelper, with the attributes that it takes from the package itself."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return {name for name in names if name.partition(".")[0] == "pipehelper"}


def private(names):
    return {name for name in names if not any(f"{line}.".startswith(f"{name}.") for line in RECORDED)}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_imports_only_public_names(path):
    names = imported_names(source_of(path))
    assert names
    assert private(names) == set()


def test_private_names_are_noticed():
    source = "import pipehelper.runtime\nfrom pipehelper import Pipeline, _text\npipehelper.batch"
    assert private(imported_names(source)) == {"pipehelper.runtime", "pipehelper._text", "pipehelper.batch"}
