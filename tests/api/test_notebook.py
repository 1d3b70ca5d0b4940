"""docs/notebook.ipynb, in a real Jupyter kernel."""

import ipaddress
import tempfile
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
from jupyter_client import AsyncKernelManager

import duo_scale

NOTEBOOK = Path(__file__).parents[2] / "docs/notebook.ipynb"


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    # A user runs cells again, which must train nothing anew.
    again = [nbformat.v4.new_code_cell(cell.source) for cell in cells[:2]]
    notebook.cells += again
    addresses = set()

    def note_addresses(**_):
        for connection in psutil.Process(kernel.provisioner.pid).net_connections("inet"):
            addresses.update(end.ip for end in (connection.laddr, connection.raddr) if end)

    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        nbclient.NotebookClient(notebook, kernel, on_cell_executed=note_addresses).execute(
            cwd=tmp_path, cleanup_kc=True
        )
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    *_, comparison, plot, samples = (cell.outputs[-1].data for cell in cells[2:])
    root = tmp_path / "duo-store"
    bounds = duo_scale.history(["duo", "noisy-first"], root)["validation_nll"]
    assert (bounds.iloc[-1] < bounds.iloc[0]).all()
    # The stored bounds compare without the loss, which this process lacks.
    assert comparison["text/plain"] == repr(duo_scale.compare("duo", "noisy-first", root=root))
    assert "image/png" in plot
    assert samples["text/plain"].count("the teacher") >= 4
    assert "".join(output.text for output in again[1].outputs).count("Nothing to do") == 2
