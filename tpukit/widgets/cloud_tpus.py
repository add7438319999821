"""The views of a TPU, and of a project's TPUs."""

from typing import Any

from tpukit.cloud.status import Listing
from tpukit.cloud.tpu import TPU


def drawing_of(result: TPU | Listing) -> None:
    """Both are saved as cards."""


def panel_for(result: TPU | Listing) -> Any:
    from tpukit.widgets.cloud_panels import TpuPanel

    return TpuPanel(result)
