"""Real clicks, during real training."""

import re

import pytest
from safetensors.numpy import load_file

from tests.browser.lab import choose, control, press

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

SETUP = """
import numpy as np, tpukit as tk
tk.connect("cpu")
x = np.random.default_rng(0).normal(size=(512, 4)).astype("float32")
data = tk.data.arrays(x, x.argmax(1))
def train(**options):
    return tk.fit(tk.models.mlp(data, hidden=[256, 256]), data, steps=10**7, **options)
"""


def step_shown(output, state="Training:"):
    title = output.get_by_text(re.compile(f"^{state} step")).inner_text()
    return int(title.split("step ")[1].split(" of")[0].replace(",", ""))


def test_the_controls_work_during_a_blocking_fit_and_run_all_keeps_its_order(notebook):
    page = notebook(
        SETUP,
        "run = train(validation=data, validate_every=512); order = ['fit']",
        "order.append('second')",
        "print(order, run.status, run.step, run.history['learning_rate_scale'])",
    )
    page.run_all()
    dashboard = page.output(1)
    expect(dashboard.get_by_role("img", name="accuracy by step")).to_be_visible()

    press(dashboard, "Pause")
    paused_at = step_shown(dashboard, "Paused at")
    press(dashboard, "Profile now")
    expect(dashboard).to_contain_text("Profile on CPU")
    press(dashboard, "Save now")
    expect(dashboard).to_contain_text(f"Last savedstep {paused_at:,}")
    (saved,) = page.path.parent.glob(f"runs/*/step-{paused_at}.safetensors")
    assert load_file(saved)["head.kernel"].shape == (256, 4)
    for _ in range(3):  # A control sends its next change only when the last is acknowledged.
        control(dashboard, "Log scale").click()
    expect(dashboard).to_contain_text("loss (log scale)")
    choose(dashboard, "Learning rate", "× 0.1")
    assert step_shown(dashboard, "Paused at") == paused_at

    press(dashboard, "Resume")
    expect(dashboard).to_contain_text("Training: step")
    expect(dashboard).not_to_contain_text(f"step {paused_at:,} of")
    assert page.output(3).inner_text() == ""
    press(dashboard, "Stop")
    expect(page.output(3)).to_contain_text("['fit', 'second'] stopped")
    expect(page.output(3)).to_contain_text(f"[({paused_at + 1}, 0.1)]")

    expect(dashboard.locator("img")).to_be_visible()
    (stored,) = page.save().cells[1].outputs
    assert set(stored.data) == {"image/png", "text/plain"}
    assert "Run stopped" in stored.data["text/plain"]


def test_background_runs_hand_loops_and_kernels_that_cannot_deliver_clicks(notebook):
    page = notebook(
        SETUP,
        "run = train(background=True)",
        "print('free', run.status, run.evaluate(data).count)",
        "print(run.wait().status)",
        """
with tk.Run() as own:
    for batch in own.batches(data, steps=10**7):
        own.record({"<img src=x onerror=alert(1)>": own.learning_rate_scale}, state={"a": "text"})
print(own.status)
""",
        """
from tpukit.widgets import kernel
kernel.get_ipython = lambda: None  # A kernel of an unknown kind.
train()
""",
        "print(tk.Run.unfinished.status, tk.Run.unfinished.evaluate(data).count)",
    )
    page.run(0)
    background = page.run(1)
    expect(page.run(2)).to_contain_text("free running 512")
    waiting = page.run(3)
    expect(background).to_contain_text("Training: step")
    press(background, "Stop")
    expect(waiting).to_contain_text("stopped")
    expect(background.locator("img")).to_be_visible()

    own = page.run(4)
    expect(own).to_contain_text("<img src=x onerror")
    press(own, "Save now")
    expect(own.get_by_role("alert")).to_contain_text("only arrays can be saved")
    expect(own.get_by_role("button", name="Profile now")).to_be_hidden()
    press(own, "Stop")
    expect(own).to_contain_text(re.compile(r"stopped\s*$"))

    deaf = page.run(5)
    expect(deaf).to_contain_text("Training: step")
    expect(deaf).to_contain_text("To stop, interrupt it")
    expect(deaf.get_by_role("button", name="Stop")).to_be_hidden()
    page.command("notebook:interrupt-kernel")
    expect(deaf).to_contain_text("KeyboardInterrupt")
    expect(page.run(6)).to_contain_text("interrupted 512")
