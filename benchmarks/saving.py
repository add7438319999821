"""How long saving a 500 MB state stalls training: tpukit against Orbax's own asynchronous save.

Each turn takes a step, starts a save, and takes the next step, which donates the state that is
being saved. The stall is that time less two steps without a save. The contenders alternate.
"""

import os
import statistics
import tempfile
import time
from datetime import timedelta

os.environ["TPUKIT_DISPLAY"] = "off"

import jax
import orbax.checkpoint as ocp

import tpukit as tk

TURNS, ARRAYS, BYTES = 9, 50, 500e6
step = jax.jit(lambda state: jax.tree.map(lambda array: array * 0.999, state), donate_argnums=0)


def turn(state, save):
    """The seconds until `save` returned, and until the step after it was done."""
    state = jax.block_until_ready(step(step(state)))
    started = time.perf_counter()
    save(state := jax.block_until_ready(step(state)))
    returned = time.perf_counter()
    state = jax.block_until_ready(step(state))
    return state, returned - started, time.perf_counter() - started


def main():
    tk.connect()
    keys = jax.random.split(jax.random.key(0), ARRAYS)
    shape = (1000, int(BYTES / ARRAYS / 4000))
    state = {f"layer_{n}": jax.random.normal(key, shape) for n, key in enumerate(keys)}
    seconds = {"no save": [], "Orbax": [], "tpukit": []}
    with tempfile.TemporaryDirectory() as scratch:
        options = ocp.CheckpointManagerOptions(max_to_keep=3)
        orbax = ocp.CheckpointManager(f"{scratch}/orbax", options=options)
        # Its timer is always due, so each record starts a save.
        with orbax, tk.Run(f"{scratch}/ours", checkpoint_every=timedelta(microseconds=1)) as run:
            contenders = {
                "no save": (lambda state: None, lambda: None),
                "Orbax": (
                    lambda state: orbax.save(run.step, args=ocp.args.StandardSave(state)),
                    orbax.wait_until_finished,
                ),
                "tpukit": (lambda state: run.record({}, state=state), run.save),
            }
            for _ in range(TURNS + 1):
                for name, (save, finish) in contenders.items():
                    state, *times = turn(state, save)
                    finish()
                    seconds[name].append(times)
    medians = {
        name: [statistics.median(column) for column in zip(*turns[1:], strict=True)]
        for name, turns in seconds.items()
    }
    plain = medians.pop("no save")
    stalls = {
        name: [a - b for a, b in zip(own, plain, strict=True)] for name, own in medians.items()
    }
    for name, (call, whole) in stalls.items():
        print(
            f"{name:>7}: {call * 1e3:4.0f} ms in the call, {whole * 1e3:4.0f} ms with the next step"
        )
    print(f"Ratio: {stalls['tpukit'][1] / stalls['Orbax'][1]:.2f}; the target is at most 1.25")


if __name__ == "__main__":
    main()
