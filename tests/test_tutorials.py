"""Runs each notebook as a reader would, in an empty folder."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")
pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """The name of a kernel that runs this interpreter on this checkout, whichever kernels the user has installed."""
    folder = tmp_path / "jupyter" / "kernels" / "tutorial"
    folder.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Python", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)  # Any but the kernel's own would hide the pictures.
    if "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return folder.name


@each_notebook
def test_runs_with_pictures_and_only_announced_warnings(path, kernel, tmp_path):
    import matplotlib.font_manager  # noqa: F401  Builds the font cache, which a notebook would otherwise mention.

    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name=kernel, timeout=300)
    pictures, prose = 0, ""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            prose = cell.source
            continue
        pictures += sum("image/png" in output.get("data", {}) for output in cell.outputs)
        stderr = "".join(output.text for output in cell.outputs if output.get("name") == "stderr")
        announced = set(re.findall(r"`(\w+Warning)`", prose))
        assert set(re.findall(r": (\w+Warning): ", stderr)) == announced, stderr
        assert announced or not stderr, stderr
        prose = ""
    assert pictures


@each_notebook
def test_is_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_index_lists_every_notebook():
    linked = re.findall(r"\((\S+\.ipynb)\)", (ROOT / "tutorials" / "README.md").read_text(encoding="utf-8"))
    assert linked
    assert linked == [path.name for path in NOTEBOOKS]
