"""`tpukit tpu`."""

import io
import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.cloud.fake_api import ZONES
from tests.cloud.machines import MISSING
from tpukit.cli import main

pytestmark = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
MINE = ["mine", "--zone", ZONES[0]]


@pytest.fixture
def tpukit(api, capsys, monkeypatch):
    """Gives the status, stdout (parsed, with --json) and stderr. `typed` is a terminal's answer."""
    monkeypatch.setenv("TPUKIT_DISPLAY", "text")

    def run(*words, typed=None):
        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", keyboard)
        status, (output, errors) = main(["tpu", *words]), capsys.readouterr()
        return status, json.loads(output) if "--json" in words else output, errors

    return run


def test_create_and_delete_ask_first(tpukit, api):
    create = ["create", *MINE, "--type", "v5e-8", "--spot", "--queued"]
    assert tpukit(*create, "--dry-run", "--json")[1]["usd_per_hour"] == pytest.approx(1.92)
    assert "add --yes" in tpukit(*create)[2]
    status, _, errors = tpukit(*create, typed="\n")
    assert (status, api.requests) == (1, [])
    assert "$1.92 an hour" in errors
    status, made, _ = tpukit(*create, "--json", typed="y\n")
    assert (status, made["state"], made["billing"], made["queued"]) == (0, "ready", "spot", True)
    assert [each["name"] for each in tpukit("list", "--json")[1]["tpus"]] == ["mine"]

    assert "would delete mine" in tpukit("delete", *MINE, "--dry-run", "--yes")[2]
    assert [tpukit("delete", *MINE, typed=typed)[0] for typed in (None, "no\n")] == [1, 1]
    assert len(api.resources) == 2
    assert tpukit("delete", *MINE, "--yes", "--json")[1]["state"] == "absent"
    assert "There is no mine" in tpukit("delete", *MINE, "--yes")[2]
    api.unreachable.add(ZONES[1])
    assert tpukit("list")[0] == 1


@pytest.fixture
def reach(pod):
    options = shlex.join(pod()._ssh_options)
    return ["pod", "--zone", ZONES[0], f"--ssh-options={options}", "--python", sys.executable]


def test_ssh_runs_a_line_on_all_or_opens_a_shell(tpukit, pod, reach, monkeypatch):
    pod().create()
    status, outputs, _ = tpukit("ssh", *reach, "--command", "echo $((1 + 1)); exit 7", "--json")
    assert (status, [each["stdout"] for each in outputs]) == (7, ["2\n", "2\n"])
    line = "echo $SSH_CONNECTION | cut -d' ' -f3"
    assert tpukit("ssh", *reach, "--host", "1", "--command", line)[1] == "127.0.0.2\n"
    assert "no host 2" in tpukit("ssh", *reach, "--host", "2")[2]
    monkeypatch.setattr(os, "execvp", lambda _, command: sys.exit(command))
    with pytest.raises(SystemExit) as replaced:
        tpukit("ssh", *reach, "--host", "1")
    assert replaced.value.code[-2:] == ["--", "127.0.0.2"]
    assert tpukit("lab", *reach, "--stop", "--json")[:2] == (0, {"running": False})


@pytest.mark.slow
def test_babysit_runs_a_script_and_leaves_nothing(tpukit, api, reach, monkeypatch):
    Path("train.py").write_text("import os, sys; print(sys.argv[1:], os.environ['MY_TOKEN'])")
    monkeypatch.setenv("MY_TOKEN", "0123456789")
    words = ["babysit", *reach, "--type", "v5e-16", "--script", "train.py", "--args=--rate '1 2'"]
    assert "launched no job" in tpukit("babysit", "pod")[2]
    assert (tpukit(*words, "--dry-run")[0], tpukit(*words)[0], api.requests) == (0, 1, [])
    status, job, errors = tpukit(*words, "--env", "MY_TOKEN", "--yes", "--json")
    assert (status, job["status"], job["left"], api.resources) == (0, "finished", None, [])
    assert "[host 1] ['--rate', '1 2'] [hidden]" in errors
    assert tpukit("babysit", "pod", "--json")[1] == job
