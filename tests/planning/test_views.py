import base64

import ipywidgets
import jax
import pytest

import tpukit as tk
from tests.planning.models import examples, perceptron, shaped
from tpukit.widgets import planning_advice, planning_preflight, views

MODEL = perceptron(128, 2**14, 2**14, 8), examples(128)


def parts(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from parts(child)


def text_of(panel):
    return " ".join(each.value for each in parts(panel.widget) if isinstance(each, ipywidgets.HTML))


def control(panel, start):
    return next(e for e in parts(panel.widget) if getattr(e, "description", "").startswith(start))


def has_picture(result):
    return base64.b64decode(views.mimebundle(result)[0]["image/png"]).startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_preflight_panel_tries_remedies_targets_and_batches():
    report = tk.preflight(*MODEL, target="T4", batch_size=2**17)
    panel = planning_preflight.panel_for(report)
    assert "does not fit" in text_of(panel)
    assert has_picture(panel)
    control(panel, "Try accumulate").click()
    assert panel.report.fits
    assert has_picture(panel)
    control(panel, "Target").value = "T5"
    control(panel, "Check again").click()
    assert "not a TPU slice or a GPU" in text_of(panel)
    control(panel, "Target").value = "H100"
    control(panel, "Check again").click()
    control(panel, "Find the largest").click()
    assert f"fits is {panel.report.batch_size:,} on H100" in text_of(panel)


def test_a_users_text_stays_text_and_no_figures_means_a_card():
    def native(x):
        return jax.ffi.ffi_call("<script>", x)(x)

    shown = text_of(planning_preflight.panel_for(tk.preflight(native, shaped(8), target="T4")))
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown
    untraced = tk.preflight(lambda x: x[x > 0], shaped(8), target="T4")
    assert "x[x &gt; 0]" in views.mimebundle(untraced)[0]["text/html"]
    assert "will not run" in text_of(planning_preflight.panel_for(untraced))


def test_the_advice_panel_ranks_by_what_is_asked():
    advice = tk.advise(*MODEL, steps=1000, batch_size=4096, targets=["CPU", "B200", "v6e-1"])
    panel = planning_advice.panel_for(advice)
    assert has_picture(advice)

    def order():
        return sorted(["CPU", "B200", "v6e-1"], key=panel._table.value.index)

    assert order()[0] == "v6e-1"
    control(panel, "Rank by").value = "time"
    assert order() == ["B200", "v6e-1", "CPU"]
    control(panel, "Rank by").value = "cost"
    assert order() == ["CPU", "v6e-1", "B200"]
    control(panel, "Reasons for").label = "B200"
    assert "No price is on record" in text_of(panel)
