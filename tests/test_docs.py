"""Runs the Python blocks of the README and the manual, as a reader without an accelerator or a network would.

A page's blocks make one script, run in a folder of its own. The pages share one process, which spares each
of them the import of torch.
"""

import re
import textwrap
from pathlib import Path

import pytest

from tests.optional import skip_if_absent

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)``` ?(?:python|py)\b[^\n]*\n(?P<code>.*?)^\1```", re.MULTILINE | re.DOTALL)
SECONDS_PER_PAGE = 120

# Leaves beside each script a file "outcome", empty if all went well.
RUNNER = f"""
import faulthandler, gc, os, pathlib, runpy, sys, traceback

faulthandler.enable()
for script in map(pathlib.Path, sys.argv[1:]):
    faulthandler.dump_traceback_later({SECONDS_PER_PAGE}, exit=True)
    os.chdir(script.parent)
    sys.argv[1:], outcome = [], ""
    try:
        runpy.run_path(str(script), run_name="__main__")
    except BaseException:
        outcome = traceback.format_exc()
    script.with_name("outcome").write_text(outcome, "utf-8")
    gc.freeze()  # or every collection in the later pages would walk all that this one has imported
"""


def script_of(markdown):
    """The page's code, each line under the number that it has in the page."""
    script = ""
    for block in BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start("code")) - script.count("\n"))
        script += textwrap.dedent(block["code"])
    return script


def run_scripts(scripts, folder, run_python):
    """Return, for each page, what went wrong, or an empty string."""
    paths = {page: folder / str(i) / f"{Path(page).name}.py" for i, page in enumerate(scripts)}
    for page, path in paths.items():
        path.parent.mkdir()
        path.write_text(scripts[page], "utf-8")
    isolated = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    done = run_python(["-c", RUNNER, *paths.values()], env=isolated, cwd=folder, check=False, timeout=None)
    unfinished = f"The process ended in this page or an earlier one:\n{done.stderr}"
    files = {page: path.with_name("outcome") for page, path in paths.items()}
    return {page: file.read_text("utf-8") if file.exists() else unfinished for page, file in files.items()}


SCRIPTS = {
    page.relative_to(ROOT).as_posix(): script
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (script := script_of(page.read_text("utf-8")))
}


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory, run_python):
    """Runs only the selected pages, so that ``-k`` is quick."""
    tests = [item for item in request.session.items if getattr(item, "function", None) is test_page]
    pages = [test.callspec.params["page"] for test in tests]
    return run_scripts({page: SCRIPTS[page] for page in pages}, tmp_path_factory.mktemp("docs"), run_python)


@pytest.mark.timeout(func_only=True)  # the runner has a limit for each page
@pytest.mark.parametrize("page", SCRIPTS)
def test_page(page, failures):
    if failures[page]:
        for name in re.findall(r"^ModuleNotFoundError: No module named '(.*)'", failures[page], re.MULTILINE):
            skip_if_absent(name)
        pytest.fail(failures[page], pytrace=False)


def test_a_failure_is_reported_for_its_page_and_line(tmp_path, run_python):
    pages = {
        "bad.md": "```python\nx = 0\n```\n\n- In a list:\n\n  ```python\n  1 / x\n  ```\n",
        "good.md": "```sh\nmake\n```\n```python\nassert 'x' not in globals()\n```\n",
        "fatal.md": "```python\nimport os\nos._exit(0)\n```\n",
    }
    found = run_scripts({page: script_of(text) for page, text in pages.items()}, tmp_path, run_python)
    assert 'bad.md.py", line 8' in found["bad.md"]
    assert "ZeroDivisionError" in found["bad.md"]
    assert found["good.md"] == ""
    assert "The process ended" in found["fatal.md"]
