import pytest

import tpukit as tk
from tpukit.hardware import CHIPS, find_slice, slices_of
from tpukit.hardware.prices import usd_per_hour


@pytest.mark.parametrize(
    ("name", "api_name", "topology", "devices", "hosts"),
    [
        ("v5e-8", "v5litepod-8", "2x4", 8, 1),
        ("v5litepod-16", "v5litepod-16", "4x4", 16, 4),
        ("TPU v6e", "v6e-1", "1x1", 1, 1),
        ("v3-8", "v3-8", "2x2", 8, 1),
        ("v3-2048", "v3-2048", "32x32", 2048, 256),
        ("v4-256", "v4-256", "4x4x8", 128, 32),
        ("v5p-8", "v5p-8", "2x2x1", 4, 1),
        ("tpu7x-128", "tpu7x-128", "4x4x4", 128, 16),
        ("8 x H100", "8xH100", "8", 8, 1),
        ("a100-80gb", "A100 80GB", "1", 1, 1),
    ],
)
def test_slices_go_by_the_names_that_people_use(name, api_name, topology, devices, hosts):
    found = find_slice(name)
    facts = found.api_name, found.topology, found.devices, found.hosts
    assert facts == (api_name, topology, devices, hosts)


def test_every_slice_is_found_by_its_own_names():
    for each in (each for chip in CHIPS.values() for each in slices_of(chip)[:12]):
        assert find_slice(each.name) == find_slice(each.api_name) == each


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("v5e-7", "nearest are v5e-1, v5e-4, v5e-8"),
        ("v3-4", "counts cores"),
        ("v5-8", "Did you mean"),
        ("0xT4", "no GPU"),
        (None, "not a TPU slice"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(name, words):
    with pytest.raises(tk.Error, match=words):
        find_slice(name)


def test_a_slice_is_priced_by_its_chips_and_unknown_stays_unknown():
    assert usd_per_hour(find_slice("v3-8")) == 8
    assert usd_per_hour(find_slice("v5e-8"), spot=True) == pytest.approx(1.92)
    assert usd_per_hour(find_slice("L4")) is None
