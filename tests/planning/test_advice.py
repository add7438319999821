import numpy as np
import pytest

import tpukit as tk
from tests.planning.models import Recommender, Transformer, codes, examples, perceptron
from tests.support import blobs
from tpukit.planning.advice import middle

WIDE = perceptron(4096, 4096, 4096, 8), examples(4096)


def test_a_tiny_model_gets_the_cpu():
    advice = tk.advise(perceptron(4, 128, 3), blobs(), epochs=20)
    assert (advice.best.accelerator, advice.verdict, advice.steps) == ("cpu", "CPU", 160)
    assert "before a rented machine had started" in str(advice)
    assert {each.accelerator for each in advice.options} == {"cpu", "gpu", "tpu"}


def test_a_large_dense_transformer_gets_a_tpu():
    tokens = examples(1024, dtype=np.int32, labels=(1024,))
    advice = tk.advise(Transformer, tokens, steps=100_000, batch_size=256)
    assert advice.best.accelerator == advice.by_cost[0].accelerator == "tpu"
    assert "tpu" in [each.accelerator for each in advice.by_time[:3]]
    assert not advice.warnings  # Its embedding is multiplied too, so it is no recommender.
    options = {each.target: each for each in advice.options}
    assert options["v5e-8"].fit_options["sharding"] == "fsdp"
    assert "v5e-1" not in options  # Too small, so a larger slice stands for its chip.
    assert options["H200"].usd_range is options["H100"].spot_usd_range is None
    assert advice.by_cost[-1].usd_range is None


def test_a_recommender_is_outside_the_estimates():
    advice = tk.advise(Recommender, examples(26, dtype=np.int32), batch_size=4096, targets="v5e-8")
    assert advice.verdict.startswith("Outside the estimates")
    assert codes(advice.warnings) == ["embedding-lookups"]


def test_prices_and_the_worth_of_time_change_the_order():
    def ranked(**options):
        machines = ["T4", "A100", "v6e-1"]
        return tk.advise(*WIDE, steps=10**6, batch_size=8192, targets=machines, **options).options

    listed = ranked()
    assert [each.target for each in listed] == ["v6e-1", "T4", "A100"]
    tpu = listed[0]
    assert middle(tpu.usd_range) == pytest.approx(2.7 * middle(tpu.seconds_range) / 3600)
    assert middle(tpu.spot_usd_range) == pytest.approx(middle(tpu.usd_range) / 5)
    own = ranked(prices={"T4": 0, "a100": (0.01, None), "v6e": 5}, waiting_usd_per_hour=0)
    assert [each.target for each in own] == ["T4", "A100", "v6e-1"]
    assert own[1].spot_usd_range is None
    assert own[2].spot_usd_range == tpu.spot_usd_range


def test_machines_that_cannot_run_it_say_why():
    advice = tk.advise(
        perceptron(2**16, 2**16), examples(2**16), batch_size=4, targets=["T4", "v3"]
    )
    assert not advice.best.possible
    assert advice.verdict.startswith("None of these")
    assert "does not fit" in advice.options[0].reasons[0]
    assert "does not divide among 8" in advice.options[1].reasons[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prices": {"T4": -1}}, "0 or more"),
        ({"prices": {"T4": "cheap"}}, "0 or more"),
        ({"prices": {"v5e-8": 9.6}}, "for one chip"),
        ({"prices": {"T5": 1}}, "not a TPU slice or a GPU"),
        ({"prices": 3}, "must name chips"),
        ({"targets": []}, "empty"),
        ({"epochs": 1, "steps": 1}, "Give one of them"),
        ({"waiting_usd_per_hour": float("nan")}, "0 or more"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(tk.Error, match=words):
        tk.advise(*WIDE, **options)
