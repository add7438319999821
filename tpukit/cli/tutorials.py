"""Finding, running and opening the tutorial notebooks."""

import importlib.util
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tpukit.errors import Error
from tpukit.widgets.uploads import LARGEST_BYTES

QUICKSTART = "01_quickstart.ipynb"
_PACKAGE = Path(__file__).parents[1]


def notebook_folder() -> Path:
    """A wheel carries the notebooks inside the package; a checkout keeps them beside it."""
    for folder in (_PACKAGE.parent / "notebooks", _PACKAGE / "notebooks"):
        if (folder / QUICKSTART).exists():
            return folder
    raise Error(f"The tutorials are missing from {_PACKAGE}. Install tpukit again.")


def demo(output: Path) -> None:
    import nbformat
    from nbconvert import HTMLExporter

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.touch()  # Found out now, not after the run.
    except OSError as error:
        raise Error(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
    notebook = nbformat.read(notebook_folder() / QUICKSTART, as_version=4)
    started = time.monotonic()
    try:
        execute(notebook, echo=True)
    finally:
        # Without the scripts that the template would fetch, so that the page works offline.
        exporter = HTMLExporter(mathjax_url="", require_js_url="")
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": "tpukit quickstart"}})
        output.write_text(page, encoding="utf-8")
    print(f"Ran the quickstart in {time.monotonic() - started:.0f} s and wrote {output}")


def execute(notebook: Any, *, echo: bool = False) -> None:
    """Run a notebook in place, in a scratch folder, with this very Python."""
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    def print_outputs(cell: Any, **_: Any) -> None:
        for output in cell.outputs if echo else ():
            if text := output.get("text") or output.get("data", {}).get("text/plain"):
                print(text.rstrip(), end="\n\n", flush=True)

    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
    # With no folders to search, "python3" can only be this interpreter's own ipykernel.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook,
        manager,
        store_widget_state=False,
        record_timing=False,
        on_cell_executed=print_outputs,
    )
    with tempfile.TemporaryDirectory() as scratch:
        if os.name == "posix":  # Sockets in a private folder, in place of open ports.
            manager.transport, manager.ip = "ipc", f"{scratch}/.kernel"
        try:
            client.execute(cwd=scratch, cleanup_kc=True)
        except (CellExecutionError, DeadKernelError) as error:
            plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
            raise Error(f"The notebook failed. Try `tpukit doctor`.\n{plain}") from None
    drop_live_panels(notebook)


def drop_live_panels(notebook: Any) -> None:
    """Remove the outputs that ended with the kernel. They alone have no text form."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [
                output for output in cell.outputs if output.get("data", {}).get("text/plain") != ""
            ]


def lab(folder: Path | None, jupyter_options: list[str]) -> None:
    if importlib.util.find_spec("jupyterlab") is None:
        raise Error("`tpukit lab` needs JupyterLab. Run: pip install jupyterlab")
    source = notebook_folder()
    if folder is None:
        folder = Path("tpukit-notebooks") if source.parent == _PACKAGE else source
    copy_tutorials(source, folder)
    command = [sys.executable, "-m", "jupyterlab", str(folder.absolute() / QUICKSTART)]
    # A larger message would close the kernel's connection, and an upload is one message.
    limit = {"websocket_max_message_size": 2 * LARGEST_BYTES}
    command.append(f"--ServerApp.tornado_settings={limit}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    sys.stdout.flush()
    os.execv(sys.executable, [*command, f"--notebook-dir={folder.absolute()}", *jupyter_options])


def copy_tutorials(source: Path, folder: Path) -> None:
    """Add the tutorials that the folder lacks. Those that it has may hold the user's work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in (*source.glob("*.ipynb"), source / "README.md"):
            if not (folder / notebook.name).exists():
                shutil.copyfile(notebook, folder / notebook.name)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Use another --folder.") from error
