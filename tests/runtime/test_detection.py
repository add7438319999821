import json
import os
import threading
from types import SimpleNamespace

import pynvml
import pytest

import tpukit as tk
from tests.support import python, serving
from tpukit.cli import main
from tpukit.hardware import find_chip
from tpukit.runtime import gpu

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}
POD = {
    "accelerator-type": "v5litepod-16",
    "agent-worker-number": "2",
    "worker-network-endpoints": "a:1:127.0.0.1,b:2:127.0.0.2,127.0.0.3,d:4:127.0.0.4",
    "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-16'\nRUNTIME_VERSION: 'image:tag'\nWORKER_ID: '2'\n",
}


def codes(found):
    return [problem.code for problem in found.problems]


def metadata(attributes):
    def respond(request):
        value = attributes.get(
            request.path.removeprefix("/computeMetadata/v1/instance/attributes/")
        )
        status = 403 if request.headers["Metadata-Flavor"] != "Google" else 200 if value else 404
        return status, {"Metadata-Flavor": "Google"}, (value or "<html>Not found</html>").encode()

    return serving(respond)


@pytest.mark.parametrize(
    ("variables", "platform", "problems"),
    [
        ({}, "local", []),
        ({"COLAB_RELEASE_TAG": "release", "COLAB_TPU_1VM": ""}, "colab", ["no-accelerator"]),
        (
            {"COLAB_RELEASE_TAG": "r", "KAGGLE_KERNEL_RUN_TYPE": "Batch"},
            "kaggle",
            ["no-accelerator"],
        ),
        ({"VERTEX_PRODUCT": "COLAB_ENTERPRISE"}, "colab-enterprise", ["no-accelerator"]),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "kubernetes", []),
        (SLURM, "slurm", ["no-accelerator"]),
        ({"SLURM_JOB_ID": "7"}, "local", []),
        ({"TPU_NAME": "grpc://127.0.0.1:8470"}, "tpu-node", ["tpu-node"]),
        ({"COLAB_RELEASE_TAG": "r", "COLAB_TPU_ADDR": "127.0.0.1:8470"}, "colab", ["tpu-node"]),
        ({"TPU_NAME": "a-ray-slice", "COLAB_TPU_ADDR": ""}, "local", []),
    ],
)
def test_platforms_without_an_accelerator(machine, variables, platform, problems):
    machine.environ |= variables
    machine.write("/kaggle/input")  # Colab has this folder too.
    found = tk.detect()
    assert (found.platform, found.accelerator, found.chip, found.chips) == (
        platform,
        "cpu",
        None,
        0,
    )
    assert codes(found) == problems
    assert found.hosts == (2 if platform == "slurm" else 1)


def test_no_metadata_is_asked_for_without_a_tpu(machine):
    machine.write("/sys/class/dmi/id/product_name", "Google Compute Engine\n")
    machine.add_tpus("virtual disk", 2)
    with metadata(POD) as server:
        machine.environ["GCE_METADATA_HOST"] = server.address
        found = tk.detect()
    assert (found.platform, found.accelerator, server.paths) == ("compute-engine", "cpu", [])


@pytest.mark.parametrize(
    ("chip", "gib", "teraflops"),
    [
        ("v2", 16, 46),
        ("v3", 32, 123),
        ("v4", 32, 275),
        ("v5e", 16, 197),
        ("v5p", 95, 459),
        ("v6e", 32, 918),
        ("7x", 192, 2307),
    ],
)
def test_each_tpu_generation(machine, chip, gib, teraflops):
    machine.add_tpus(chip, 4, functions=2 if chip == "7x" else 1)
    with metadata({"worker-network-endpoints": "127.0.0.1"}) as server:
        machine.environ["GCE_METADATA_HOST"] = server.address
        found = tk.detect()
    assert (found.platform, found.accelerator, found.chip) == ("tpu-vm", "tpu", chip)
    assert (found.chips, found.hosts, found.problems, found.precision) == (4, 1, (), "bfloat16")
    assert (found.memory_bytes, found.peak_flops) == (gib * 2**30, teraflops * 1e12)


def test_a_chip_without_figures_shows_unknown(machine):
    machine.add_tpus("8t", 1)
    found = tk.detect()
    assert (found.chip, found.peak_flops, found.memory_bytes) == ("8t", None, None)
    assert "Peak rate  unknown" in str(found)


def test_a_pod_is_read_from_the_metadata_and_the_environment_beats_it(machine):
    machine.add_tpus("v5e", 4)
    with metadata(POD) as server:
        machine.environ["GCE_METADATA_HOST"] = server.address
        found = tk.detect()
        machine.environ |= {
            "MEGASCALE_NUM_SLICES": "2",
            "MEGASCALE_SLICE_ID": "1",
            "TPU_WORKER_ID": "3",
        }
        sliced = tk.detect()
    assert (found.hosts, found.cluster.index, found.cluster.coordinator) == (4, 2, "127.0.0.1:8482")
    assert "16 × v5e (v5litepod-16); host 2 of 4" in str(found)
    assert (sliced.hosts, sliced.cluster.index) == (8, 7)


@pytest.mark.parametrize(
    ("variables", "platform", "hosts"),
    [
        ({"COLAB_RELEASE_TAG": "r", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, "colab", 1),
        ({"KAGGLE_KERNEL_RUN_TYPE": "Batch", "TPU_PROCESS_ADDRESSES": "local"}, "kaggle", 1),
        (
            {"KUBERNETES_SERVICE_HOST": "k", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"},
            "gke",
            2,
        ),
        ({"TPU_SKIP_MDS_QUERY": "1"}, "tpu-vm", 1),
    ],
)
def test_tpus_that_need_no_metadata(machine, variables, platform, hosts):
    machine.add_tpus("v5e", 1)
    with metadata(POD) as server:
        machine.environ |= variables | {"GCE_METADATA_HOST": server.address}
        found = tk.detect()
    assert (found.platform, found.chips, found.hosts, server.paths) == (platform, 1, hosts, [])


@pytest.mark.parametrize("fault", ["hangs", "error page", "impostor"])
def test_a_bad_metadata_server_is_reported_and_not_believed(machine, fault):
    machine.add_tpus("v4", 4)
    returned = threading.Event()

    def respond(_):
        if fault == "hangs":
            returned.wait()  # So detection cannot have waited for the answer.
        return 500 if fault == "error page" else 200, {}, b"a,b,c"

    with serving(respond) as server:
        machine.environ["GCE_METADATA_HOST"] = server.address
        found = tk.detect()
        returned.set()
    assert (found.chips, found.hosts, codes(found)) == (4, 1, ["cluster-unknown"])


@pytest.fixture
def tpu(machine):
    machine.environ["TPU_SKIP_MDS_QUERY"] = "1"
    machine.add_tpus("v6e", 4)
    return machine


def test_the_process_that_holds_the_tpu_is_named_without_its_secrets(tpu):
    tpu.add_process(4242, "python train.py --token=secret", holds="/dev/vfio/11")
    tpu.add_process(4243, "qemu", holds="/dev/vfio/99")
    tpu.add_process(os.getpid(), "pytest", holds="/dev/vfio/10")
    (problem,) = tk.detect().problems
    assert (problem.code, problem.severity) == ("tpu-busy", "error")
    assert problem.message == "The TPU is held by process 4242 (python train.py)."
    tpu.environ["TPU_VISIBLE_CHIPS"] = "2,3"  # Other chips than the one that is held.
    assert (tk.detect().chips, tk.detect().problems) == (2, ())


def test_a_held_lock_a_leftover_one_and_another_users_are_told_apart(tpu):
    lock = tpu.write("/tmp/libtpu_lockfile")
    lock.chmod(0o644)
    (leftover,) = tk.detect().problems
    assert (leftover.code, leftover.severity) == ("tpu-leftover-lock", "note")

    tpu.user_id += 1
    (foreign,) = tk.detect().problems
    assert (foreign.code, foreign.fix) == ("tpu-foreign-lock", "Run: sudo rm /tmp/libtpu_lockfile")

    tpu.add_process(99, "python other.py", locks=lock)  # Another user's: its files are private.
    (held,) = tk.detect().problems
    assert (held.code, "process 99" in held.message, lock.exists()) == ("tpu-busy", True, True)


def test_hugepages_get_a_note(tpu):
    tpu.write("/sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
    assert codes(tk.detect()) == ["hugepages"]


@pytest.mark.parametrize(
    ("name", "chip", "precision"),
    [
        ("Tesla T4", "T4", "float16"),
        ("Tesla V100-SXM2-16GB", "V100", "float16"),
        ("NVIDIA L4", "L4", "bfloat16"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB", "bfloat16"),
        ("NVIDIA H100 80GB HBM3", "H100", "bfloat16"),
        ("NVIDIA H100 PCIe", "H100 PCIe", "bfloat16"),
        ("Tesla P100-PCIE-16GB", "Tesla P100-PCIE-16GB", "float32"),
    ],
)
def test_gpus(machine, name, chip, precision):
    machine.add_gpus(name, 2)
    found = tk.detect()
    assert (found.accelerator, found.chip, found.chips) == ("gpu", chip, 2)
    assert (found.precision, found.problems) == (precision, ())


def test_near_names_are_not_guessed_at():
    assert [find_chip(name) for name in ("NVIDIA L40S", "NVIDIA GH200 480GB", "TPU v4 lite")] == [
        None
    ] * 3
    assert (find_chip("TPU v5").name, find_chip("TPU v5 lite").name) == ("v5p", "v5e")


def test_nvml_describes_a_gpu_that_the_table_lacks(machine, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    machine.write("/dev/dxg")
    assert tk.detect().accelerator == "cpu"  # WSL has that file with any graphics card.
    monkeypatch.setattr(gpu, "_ask_nvml", machine.ask_nvml)
    for name, answer in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda _: "NVIDIA GeForce RTX 3060",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=12 * 2**30),
        "DeviceGetCudaComputeCapability": lambda _: (8, 6),
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    found = tk.detect()
    assert (found.memory_bytes, found.precision, found.peak_flops) == (12 * 2**30, "bfloat16", None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    assert tk.detect().memory_bytes is None


@pytest.mark.parametrize(("visible", "chips"), [("1", 1), ("0,9,1", 1), ("", 0), ("-1", 0)])
def test_cuda_visible_devices(machine, visible, chips):
    machine.add_gpus("Tesla T4", 2)
    machine.environ["CUDA_VISIBLE_DEVICES"] = visible
    found = tk.detect()
    assert (found.chips, codes(found)) == (chips, [] if chips else ["gpu-hidden"])


def test_a_gpu_without_a_driver_is_mentioned(machine):
    machine.write("/sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de")
    machine.write("/sys/bus/pci/devices/0000:01:00.0/class", "0x030200")
    assert codes(tk.detect()) == ["gpu-unreachable"]


def test_doctor_prints_the_card_or_json_and_fails_on_an_error(tpu, capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out == f"{tk.detect()}\n"
    tpu.add_process(5, "python", holds="/dev/vfio/10")
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["chip"], report["hosts"], report["peak_flops"]) == ("v6e", 1, 918e12)
    assert report["problems"][0]["code"] == "tpu-busy"


def test_importing_and_detecting_load_no_framework():
    loaded = python("""
        import sys, tpukit
        heavy = {"jax", "flax", "keras", "tensorflow", "torch", "numpy", "matplotlib", "IPython"}
        str(tpukit.detect())
        print(heavy & set(sys.modules))
    """)
    assert loaded == "set()\n"


TF_CONFIG = '{"cluster": {"chief": ["a:1"], "worker": ["b:2", "c:3"]}, "task": %s}'


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TPUKIT_HOSTS": "a:1,b:2", "TPUKIT_HOST_INDEX": "1"}, (2, 1, "a:8482", "b:2")),
        ({"TPUKIT_HOSTS": "a, b", "JOB_COMPLETION_INDEX": "0"}, (2, 0, "a:8482", "a")),
        ({"TPUKIT_HOSTS": "a:1", **SLURM}, (1, 0, None, None)),
        ({"SKYPILOT_NODE_IPS": "a\nb\nc\n", "SKYPILOT_NODE_RANK": "2"}, (3, 2, "a:8482", "c")),
        ({"TF_CONFIG": TF_CONFIG % '{"type": "worker", "index": 0}'}, (3, 1, "a:8482", "b:2")),
        ({"TF_CONFIG": TF_CONFIG % '{"type": "evaluator", "index": 0}'}, (1, 0, None, None)),
    ],
)
def test_hosts_that_something_else_has_listed(machine, variables, expected):
    machine.environ |= variables
    cluster = tk.detect().cluster
    assert (cluster.hosts, cluster.index, cluster.coordinator, cluster.address) == expected


@pytest.mark.parametrize("variables", [{"TPUKIT_HOSTS": "a,b"}, {"TF_CONFIG": "[1]"}])
def test_a_list_of_hosts_that_cannot_be_read_is_reported(machine, variables):
    machine.environ |= variables
    assert [problem.code for problem in tk.detect().problems] == ["cluster-unknown"]


def test_a_rehearsal_leaves_the_accelerator_alone(machine):
    machine.add_tpus("v6e", 4)
    machine.environ["TPUKIT_REHEARSAL"] = "1"
    assert (tk.detect().problems, tk.connect("tpu").accelerator) == ((), "cpu")
