"""Which files of a store are the examples, and the label of each."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpukit.data import files
from tpukit.data.labels import checked_classes, natural_order, numbers_by_name, unknown_label
from tpukit.data.pictures.stores import Names, Store
from tpukit.errors import Error, check_choice, warn

_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_DOCUMENTS = {
    ".txt",
    ".md",
    ".xml",
    ".yaml",
    ".yml",
    ".html",
    ".ipynb",
    ".py",
    *files.TABLE_SUFFIXES,
}
Group = tuple[tuple[str, ...], range]
"""A folder's path as parts, and the numbers of its images."""


@dataclass(frozen=True)
class Found:
    names: Names
    groups: list[Group]
    tables: list[str]


@dataclass(frozen=True)
class Index:
    """The examples: the number of each one's file among the names, and its label."""

    files: np.ndarray
    labels: np.ndarray | None
    classes: tuple[str, ...] | None
    absent: tuple[tuple[str, str], ...] = ()


def find_images(store: Store) -> Found:
    found = Found(Names(), [], [])
    strange: Counter[str] = Counter()
    for parts, names in store.walk():
        start, prefix = len(found.names), "".join(f"{part}/" for part in parts)
        for name in names:
            suffix = name[name.rfind(".") :].lower() if "." in name else ""
            if suffix in files.IMAGE_SUFFIXES:
                found.names.add(prefix + name)
            elif suffix in files.TABLE_SUFFIXES and len(found.tables) < 100:
                found.tables.append(prefix + name)
            elif suffix not in _DOCUMENTS and name.upper() not in ("LICENSE", "README"):
                strange[suffix or "no extension"] += 1
        if len(found.names) > start:
            found.groups.append((parts, range(start, len(found.names))))
    others = ", ".join(f"{count:,} with {suffix}" for suffix, count in strange.most_common(5))
    if not found.groups:
        only = f", only files: {others}" if others else ""
        raise Error(
            f"{files.shown(store.path)} holds no images{only}. "
            "Give a folder with one folder of images a class, such as cats/1.jpg and dogs/1.jpg."
        )
    if others:
        warn(f"Files in {files.shown(store.path)} not named as images were left out: {others}.")
    return found


def by_folder(
    store: Store, found: Found, split: str | None, classes: Sequence[str] | None
) -> Index:
    """Each image has the class of the topmost folder that is no wrapper and no part."""
    groups = _unwrapped(found.groups)
    parts = {path[0]: _PARTS.get(path[0].lower()) for path, _ in groups if path}
    teachers = None

    def within(part: str | None) -> list[Group]:
        return [(p[1:], rows) for p, rows in groups if p and (parts[p[0]] or p[0]) == part]

    # "train" may also be a class, beside "bus" and "car".
    if (parts and None not in parts.values()) or any(path for path, _ in within("train")):
        only = len(parts) == 1 and split is None
        wanted = (
            next(iter(parts.values())) if only else _PARTS.get(str(split or "train").lower(), split)
        )
        check_choice("split", wanted, sorted({part or name for name, part in parts.items()}))
        groups, teachers = within(wanted), within("train")
    if teachers is None and split is not None:
        raise Error(
            f"split={split!r} needs folders such as train and test, and {files.shown(store.path)} "
            "has none. Leave it out, and use .split(0.2) to hold some images out."
        )
    if found.tables and split is None and len({path[:1] for path, _ in groups}) == 1:
        warn(
            f"These images are all in one folder. If {found.tables[0]} labels them, "
            "pass it as labels=."
        )
    loose = [rows for path, rows in groups if not path]
    if len(loose) == len(groups):
        return Index(_numbers(groups), None, None)
    if loose:
        warn(
            f"{sum(map(len, loose)):,} images, such as {found.names[loose[0][0]]}, are in no "
            "class's folder, and were left out. Move them into one."
        )
    groups = [(path, rows) for path, rows in groups if path]
    own = [_class_name(path) for path, _ in groups]
    taught = {_class_name(path) for path, _ in teachers or () if path}
    names = checked_classes(natural_order(taught or set(own)) if classes is None else classes)
    numbers = numbers_by_name(names, own)
    if (numbers < 0).any():
        raise unknown_label(own[int(np.argmin(numbers))], names)
    return Index(_numbers(groups), np.repeat(numbers, [len(rows) for _, rows in groups]), names)


def _class_name(path: tuple[str, ...]) -> str:
    return unicodedata.normalize("NFC", path[0]).strip()  # macOS stores accents apart.


def _numbers(groups: list[Group]) -> np.ndarray:
    return np.concatenate([np.arange(rows.start, rows.stop, dtype=np.int32) for _, rows in groups])


def _unwrapped(groups: list[Group]) -> list[Group]:
    """Without the folders that hold everything, as zipping a folder adds."""
    while len({path[:1] for path, _ in groups}) == 1 and any(len(path) > 1 for path, _ in groups):
        if groups[0][0][0].lower() in _PARTS:
            break
        groups = [(path[1:], rows) for path, rows in groups]
    return groups


def by_table(
    store: Store, found: Found, source: Any, label: str | None, file: str | None, classes: Any
) -> Index:
    """The images that a table names, in its order."""
    from tpukit.data.tables.reading import Layout, parse, read_cells
    from tpukit.data.tables.targets import read_labels

    inside = [
        name
        for name in found.tables
        if isinstance(source, str) and f"/{name}".endswith(f"/{source}")
    ]
    if len(inside) == 1:
        cells = parse(inside[0], store.read(inside[0]), Layout())
    else:
        cells = read_cells(source, Layout())
    cells.warn_of_notes()
    finder = _Finder(found.names)
    label = None if label is None else cells.need(label, "to be the label")
    if file is None:
        texts = [name for name in cells.columns if name != label]
        file = max(texts, key=lambda n: (finder(cells.text(n)[:50].to_pylist()) != -1).sum())
    file = cells.need(file, "to name the files")
    if label is None:
        if len(others := [name for name in cells.columns if name != file]) != 1:
            raise Error(f"Say which of the columns {others} of {cells.name} to predict, as label=.")
        label = others[0]
    labels, names = read_labels(cells, label, classes)
    wanted = cells.text(file).to_pylist()
    numbers = finder(wanted)
    if (numbers == -2).any():
        row = int(np.argmin(numbers))
        raise Error(
            f"{cells.at(row, file)}: several files are named {wanted[row]!r}. Add its folder."
        )
    absent = tuple(
        (wanted[row], f"{cells.at(row, file)} names it, but there is no such image")
        for row in np.flatnonzero(numbers < 0).tolist()
    )
    if unnamed := len(found.names) - len(np.unique(numbers[numbers >= 0])):
        warn(
            f"{unnamed:,} of {len(found.names):,} images are not in {cells.name}, "
            "and were left out."
        )
    return Index(numbers[numbers >= 0], labels[numbers >= 0], names, absent)


class _Finder:
    """Finds files by the end of their path, with or without the extension, in any case."""

    def __init__(self, names: Names) -> None:
        self._names = names
        stems = (hash(_stem(_plain(names[number]))) for number in range(len(names)))
        hashes = np.fromiter(stems, np.int64, len(names))  # A dict would be ten times the size.
        self._order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[self._order]

    def __call__(self, wanted: list[str]) -> np.ndarray:
        """Each one's number; -1 for no such file, and -2 for several."""
        return np.fromiter(map(self._find, wanted), np.int32, len(wanted))

    def _find(self, name: str) -> int:
        plain = _plain(name)
        key = hash(_stem(plain))
        near = self._order[self._hashes.searchsorted(key) : self._hashes.searchsorted(key, "right")]
        paths = {int(number): _plain(self._names[number]) for number in near}
        for fits in (
            lambda number, path: self._names[number] == name,
            lambda _, path: path.endswith(plain) or path.rpartition(".")[0].endswith(plain),
            lambda _, path: plain.endswith(path),
            lambda _, path: path.endswith(plain[plain.rfind("/") :]) and path.count("/") == 1,
        ):
            if numbers := [number for number, path in paths.items() if fits(number, path)]:
                return numbers[0] if len(numbers) == 1 else -2
        return -1


def _plain(name: str) -> str:
    name = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return "/" + name.removeprefix("./").lstrip("/")


def _stem(plain: str) -> str:
    name = plain[plain.rfind("/") + 1 :]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in files.IMAGE_SUFFIXES else name
