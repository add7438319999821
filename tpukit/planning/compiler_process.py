"""The child process that loads libtpu. Run as a script; every use of topologies is in this file.

Each line of its input names a folder that holds a request. It answers there, and prints a line.
"""

import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

_MOST_PLAIN_ARGUMENTS = 2000  # Beyond this, JAX passes a TPU's arguments as one tuple.


def _devices(request: dict[str, Any]) -> Any:
    import numpy as np
    from jax.experimental import mesh_utils, topologies

    options: dict[str, Any] = {}
    if request["chips"] == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if request["megacore"]:
        options["chip_config_name"] = "megacore"
    devices = topologies.get_topology_desc(request["topology"], "tpu", **options).devices
    if len(shape := request["mesh"]) > 1:  # As `connect` orders them.
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return np.array(devices[: shape[0]])


def _compile(code: bytes, devices: Any) -> Any:
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.extend.mlir import ir

    client = devices.flat[0].client
    options = compiler.get_compile_options(
        1, devices.size, devices.reshape(1, -1), detailed_logging=False, backend=client
    )
    with mlir.make_ir_context():
        module = ir.Module.parse(code)
        main: Any = ir.SymbolTable(module.operation)["main"]
        results = main.res_attrs or []
        free = [".sharding" not in str(attributes) for attributes in results]
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = free or [True]
        options.parameter_is_tupled_arguments = len(main.arguments) > _MOST_PLAIN_ARGUMENTS
        on = xla_client.DeviceList(tuple(devices.flat))
        return compiler.backend_compile_and_load(client, module, on, options, [])


def _answer(folder: Path) -> dict[str, Any]:
    try:
        devices = _devices(json.loads((folder / "request.json").read_text()))
    except Exception as error:
        return {"unavailable": str(error)}
    try:
        executable = _compile((folder / "program").read_bytes(), devices)
    except Exception as error:
        return {"refusal": str(error)}
    return {
        "peak_bytes": executable.get_compiled_memory_stats().peak_memory_in_bytes,
        "text": executable.hlo_modules()[0].to_string(),
    }


def _listen(requests: "queue.Queue[str]") -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)  # The parent is done or dead, so a compilation under way is of no use.


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints is no reply.
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        folder = Path(requests.get())
        (folder / "answer.json").write_text(json.dumps(_answer(folder)))
        print(file=replies, flush=True)


if __name__ == "__main__":
    main()
