"""`data.load`: send a source to its reader."""

from typing import Any

from tpukit.data.builtin import READERS, load_builtin
from tpukit.data.dataset import Dataset
from tpukit.errors import Error, check_choice, suggest


def load(source: str, **options: Any) -> Dataset:
    """Open a built-in dataset: "digits", "mnist", "fashion_mnist" or "cifar10".

    "digits" needs no network. The others are downloaded once, and take `split="test"` for their
    publisher's test part.
    """
    if not isinstance(source, str) or source not in READERS:
        raise Error(
            f"{source!r:.80} is not a built-in dataset ({', '.join(READERS)})."
            f"{suggest(source, READERS)} For your own data, use tk.data.arrays(x, y)."
        )
    for option in options:
        check_choice("option", option, ["split"])
    return load_builtin(source, **options)
