import os
import shutil
import socket
import subprocess
import time
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import free_port
from tpukit.data import files

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TPUKIT_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0, 0))


@pytest.fixture(scope="session")
def emulator():
    """The port of Google's Bigtable emulator, on loopback."""
    gcloud = shutil.which("gcloud")
    beside = gcloud and Path(gcloud).resolve().parents[1] / "platform/bigtable-emulator/cbtemulator"
    if not (program := shutil.which("cbtemulator") or (beside and shutil.which(beside))):
        pytest.skip("Needs cbtemulator on PATH, or gcloud with its bigtable component.")
    port = free_port()
    command = [program, "-host", "127.0.0.1", "-port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.02)
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="session")
def bigtables(emulator):
    """`make(name, {key: {qualifier: value}})` gives a table; `make(name, port=...)` opens it."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import bigtable
    from google.cloud.bigtable import data

    clients = []

    def make(name, rows=None, port=emulator):
        account = {"project": "p", "credentials": AnonymousCredentials()}
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Connecting to Bigtable emulator")
            patch.setenv("BIGTABLE_EMULATOR_HOST", f"127.0.0.1:{port}")
            clients.append(data.BigtableDataClient(**account))
            table = clients[-1].get_table("i", name)
            if rows is not None:
                admin = bigtable.Client(admin=True, **account).instance("i").table(name)
                admin.create(column_families={"f": None})
                entries = [
                    data.RowMutationEntry(
                        key, [data.SetCell("f", q, v, 1000) for q, v in cells.items()]
                    )
                    for key, cells in rows.items()
                ]
                table.bulk_mutate_rows(entries)
        return table

    yield make
    for client in clients:
        client.close()
