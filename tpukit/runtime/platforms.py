"""Which service this process runs on."""

import sys

from tpukit.display import Problem
from tpukit.runtime.host import Host, read_text

TITLES = {
    "kaggle": "Kaggle",
    "colab-enterprise": "Colab Enterprise",
    "colab": "Colab",
    "slurm": "Slurm",
    "gke": "GKE",
    "kubernetes": "Kubernetes",
    "tpu-vm": "a TPU VM",
    "tpu-node": "a TPU Node's client",
    "compute-engine": "Compute Engine",
    "local": "this machine",
}
ON_GOOGLE_CLOUD = ("tpu-vm", "gke", "compute-engine")
_SLURM_STEP = (
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)
_COLAB_MENU = "Choose Runtime > Change runtime type, and pick a TPU or GPU."
_HOW_TO_GET_ONE = {
    "colab": _COLAB_MENU,
    "colab-enterprise": "Connect to a runtime whose template has a GPU or TPU.",
    "kaggle": "Choose Settings > Accelerator, and pick a TPU or GPU.",
    "slurm": "Ask for one when you submit the job, as in: srun --gpus=1",
}


def find_platform(host: Host, *, has_tpu: bool) -> str:
    on_google = "Google" in read_text(host.path("/sys/class/dmi/id/product_name"))
    if host.variable("KAGGLE_KERNEL_RUN_TYPE"):  # First: Kaggle's images are built on Colab's.
        return "kaggle"
    if host.variable("VERTEX_PRODUCT") == "COLAB_ENTERPRISE":
        return "colab-enterprise"
    if (
        host.variable("COLAB_RELEASE_TAG")
        or host.path("/var/colab/hostname").exists()
        or "google.colab" in sys.modules
    ):
        return "colab"
    if all(host.variable(name) for name in _SLURM_STEP):
        return "slurm"
    if host.variable("KUBERNETES_SERVICE_HOST"):
        return "gke" if on_google or has_tpu else "kubernetes"
    if has_tpu:
        return "tpu-vm"
    if _points_at_tpu_node(host):
        return "tpu-node"
    return "compute-engine" if on_google else "local"


def _points_at_tpu_node(host: Host) -> bool:
    # A bare TPU_NAME proves nothing: Ray sets it on ordinary slices.
    return bool(
        host.variable("COLAB_TPU_ADDR")
        or host.variable("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS")
        or host.variable("TPU_NAME").startswith("grpc://")
    )


def how_to_get_accelerator(platform: str) -> str:
    return _HOW_TO_GET_ONE.get(platform, "Use a machine that has one, such as Colab or Kaggle.")


def problems_without_accelerator(host: Host, platform: str) -> list[Problem]:
    """What to tell someone who may believe that they have an accelerator."""
    if _points_at_tpu_node(host):
        message = (
            "The environment points at a TPU Node, a TPU reached over the network. "
            "That design is retired, and JAX dropped it in 0.4.0."
        )
        fix = _COLAB_MENU if platform == "colab" else "Run your code on a TPU VM instead."
        return [Problem("tpu-node", "error", message, fix)]
    if platform in _HOW_TO_GET_ONE:
        message = "This runtime has no accelerator, so training would run on the CPU."
        return [Problem("no-accelerator", "warning", message, _HOW_TO_GET_ONE[platform])]
    return []
