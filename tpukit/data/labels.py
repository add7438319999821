"""Class names, and the whole numbers that stand for them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tpukit.errors import Error, suggest

_MOST_CLASSES = 1_000_000
NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
"""For `str.translate`: the full-width forms that East Asian keyboards type, to ASCII."""


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted as a person would: 1, 2, 10, and "apple" before "Banana"."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"([0-9]{1,18})", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=key)


def checked_classes(classes: Iterable[object]) -> tuple[str, ...]:
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise Error(f'classes={classes!r} must be a list of names, such as ["cat", "dog"].')
    names = tuple(map(str, classes))
    if len(set(names)) < len(names):
        raise Error(f"classes={list(names)} repeats a name. Give each class once.")
    return names


def encode_labels(
    labels: np.ndarray, classes: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Labels as a model takes them, and their classes; None where they are not classes."""
    names = None if classes is None else checked_classes(classes)
    if labels.dtype.kind == "O" and not any(isinstance(label, str) for label in labels.flat):
        labels = np.array(labels.tolist())  # Numbers that pandas kept as objects.
    if labels.ndim == 2 and labels.shape[1] == 1 and labels.dtype.kind != "f":
        labels = labels[:, 0]
    if labels.dtype.kind in "OUS":
        return _encode_names(labels, names)
    if labels.dtype.kind == "b" and labels.ndim == 1:
        return labels.astype(np.int32), names or ("False", "True")
    if labels.dtype.kind == "f" and names is not None and labels.ndim == 1:
        if (fractional := labels != np.round(labels)).any():
            raise Error(
                f"The label {labels[fractional][0]} is not a whole number, so it cannot stand "
                "for one of the classes. Mend it, or leave out classes= to predict numbers."
            )
        labels = labels.astype(np.int32)
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        return labels, names
    # Whole numbers are never renumbered: output 3 of a model is label 3.
    largest = int(labels.max())
    if names is None:
        return labels, tuple(map(str, range(largest + 1))) if largest < _MOST_CLASSES else None
    if largest >= len(names):
        raise Error(
            f"The label {largest} has no name among {len(names)} classes, which are numbered "
            f"0 to {len(names) - 1}. Add the missing names, or number the labels from 0."
        )
    return labels, names


def _encode_names(
    labels: np.ndarray, classes: tuple[str, ...] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    for row, label in enumerate(labels.flat if labels.dtype.kind == "O" else ()):
        if not isinstance(label, str):
            raise Error(
                f"The label of example {row} is {label!r}, while others are text. "
                "Fill it in, or remove that example."
            )
    found, codes = np.unique(labels.astype(str), return_inverse=True)
    classes = classes or tuple(natural_order(found.tolist()))
    return _numbers_in(classes, found.tolist())[codes].reshape(labels.shape), classes


def _numbers_in(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """The number that each name has among the classes."""
    numbers = {name: number for number, name in enumerate(classes)}
    for name in names:
        if name not in numbers:
            raise unknown_label(name, classes)
    return np.array([numbers[name] for name in names], np.int32)


def numbers_by_name(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each name's number among the classes, or -1. Letter case counts only where it has to."""
    exact = {name: number for number, name in enumerate(classes)}
    folded = {fold(name): number for name, number in exact.items() if len(name) > 1}
    if len(folded) < sum(len(name) > 1 for name in exact):
        folded = {}
    return np.array([exact.get(name, folded.get(fold(name), -1)) for name in names], np.int32)


def fold(name: str) -> str:
    """A name without what people mean as no difference: case, spacing, width, a full stop."""
    plain = " ".join(unicodedata.normalize("NFC", name.translate(NARROW)).casefold().split())
    return plain.removesuffix(".") if plain[-3:-1].isalpha() and len(plain) > 2 else plain


def first_few(classes: Sequence[str], spell: Callable[[str], str] = str) -> str:
    return ", ".join(map(spell, classes[:12])) + (", ..." if len(classes) > 12 else "")


def unknown_label(name: str, classes: Sequence[str]) -> Error:
    shown = first_few(classes, repr)
    return Error(
        f"The label {name!r} is not one of the classes ({shown}).{suggest(name, classes[:1000])} "
        "Correct it, remove those examples, or train with that class too."
    )


def are_numbered(classes: Sequence[str]) -> bool:
    """Whether these classes have no names but their own numbers."""
    return all(name == str(number) for number, name in enumerate(classes))
