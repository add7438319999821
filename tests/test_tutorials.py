import os
import subprocess
import sys

import pytest

from tpukit.cli import main, tutorials

NOTEBOOKS = sorted(tutorials.notebook_folder().glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorial_passes_nbval(notebook, tmp_path):
    # Lax, since strict mode cannot follow a live display: cells marked NBVAL_CHECK_OUTPUT count.
    assert "NBVAL_CHECK_OUTPUT" in notebook.read_text()
    copy = tmp_path / notebook.name
    copy.write_bytes(notebook.read_bytes())
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-q", copy]
    variables = os.environ | {"TPUKIT_DISPLAY": "widgets"}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_lab_opens_copies_and_never_overwrites_them(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command))
    monkeypatch.setattr(tutorials.importlib.util, "find_spec", lambda name: name)
    assert main(["lab", "--folder", str(tmp_path), "--no-browser"]) == 0
    copy = tmp_path / tutorials.QUICKSTART
    assert copy.read_bytes() == NOTEBOOKS[0].read_bytes()
    assert {str(copy), "--no-browser"} < set(commands[0])
    copy.write_text("my work")
    main(["lab", "--folder", str(tmp_path)])
    assert copy.read_text() == "my work"


def test_commands_explain_what_they_lack(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "--output", str(tmp_path / "file" / "page.html")]) == 1
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    assert main(["lab"]) == 1
    errors = capsys.readouterr().err
    assert "Choose another --output" in errors
    assert "pip install jupyterlab" in errors
