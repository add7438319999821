"""Fetching the compiler, with pip held to a folder of stand-in wheels."""

import os
import sys
import zipfile

import pytest

import tpukit as tk
from tests.planning.models import shaped
from tpukit.cli import main
from tpukit.planning import libtpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="libtpu is for Linux")


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUKIT_LIBTPU", str(tmp_path / "private"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))

    def add(version):
        with zipfile.ZipFile(tmp_path / f"libtpu-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("libtpu/libtpu.so", version)
            about = f"libtpu-{version}.dist-info"
            wheel.writestr(
                f"{about}/METADATA", f"Metadata-Version: 2.1\nName: libtpu\nVersion: {version}"
            )
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{about}/RECORD", "")

    return add


@pytest.mark.slow
def test_the_version_that_jax_asks_for_goes_to_a_private_folder(wheels, tmp_path, capsys):
    wheels("99.0")
    with pytest.raises(tk.Error, match="Could not fetch.*index that offers.*compile=False"):
        libtpu.obtain()
    assert not list((tmp_path / "private").iterdir())

    wanted = str(libtpu.requirement().specifier).strip("=.*")
    wheels(wanted)
    assert main(["preflight", "--install"]) == 0
    assert capsys.readouterr().out == f"{libtpu.find()}\n"
    assert libtpu.find().is_relative_to(tmp_path / "private")
    assert libtpu.find().read_text() == wanted

    with pytest.raises(tk.Error, match="damaged, delete its folder"):  # It is no real library.
        tk.preflight(abs, shaped(3), target="v5e-1")


def test_other_systems_and_a_bad_folder_are_explained(wheels, tmp_path, monkeypatch):
    (tmp_path / "private").touch()
    with pytest.raises(tk.Error, match="Set TPUKIT_LIBTPU"):
        libtpu.obtain()
    monkeypatch.setattr(libtpu.platform, "machine", lambda: "arm64")
    with pytest.raises(tk.Error, match="only for Linux on x86-64"):
        libtpu.obtain()
