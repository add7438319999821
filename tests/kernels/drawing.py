"""Each new shape compiles, so the properties draw few shapes, and many values for each."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

generators = st.integers(0, 2**32).map(np.random.default_rng)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
