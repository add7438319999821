"""`data.text`: text as tokens, packed to one length or bucketed."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpukit.data import files
from tpukit.data.dataset import Dataset
from tpukit.data.decoding import decode_text
from tpukit.data.sequence import Bucketed, bucketed
from tpukit.errors import Error, check_choice, check_count, warn

LARGEST_TEXT_BYTES = 4 * 2**30
_DEFAULT_LENGTH = 256
_DOCUMENT_BREAKS = {"files": None, "paragraphs": r"\n\s*\n", "lines": r"\n"}


def text(
    source: Any,
    *,
    tokenizer: Any = "bytes",
    length: int | None = None,
    buckets: Sequence[int] | str | None = None,
    documents: str | None = None,
    column: str | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    end_token: int | None = None,
    truncate: bool = False,
    encoding: str | None = None,
) -> Dataset:
    """A dataset of tokens. Without `label`, "y" is the next token at each place.

    "mask" is true where "x" is no padding, and "sample_weight" keeps padding out of the loss.

    Args:
        source: A path, folder, glob, URL or list of files; with `column`, a table or DataFrame.
        tokenizer: "bytes" for UTF-8, a function from text to ids, or anything with `.encode`.
        length: Join the documents, and cut them into examples of this many tokens; 256 by default.
        buckets: Or keep one document an example, padded to one of these lengths; "auto" for
            powers of two. This is the default with `label`.
        documents: "files", "paragraphs" or "lines"; by default, files, or lines with `buckets`.
        column: The column of a table that holds the text.
        label: The column to predict for each text, in place of the next token.
        end_token: What ends a document, and pads; by default the tokenizer's own, or 0 for bytes.
        truncate: Whether to cut what is longer than every bucket, in place of refusing it.
    """
    if label is not None and column is None:
        raise Error("label= names a column of a table. Name the one with the text too, as column=.")
    if length is not None and (buckets is not None or label is not None):
        raise Error("length= joins documents, so it goes with neither buckets= nor label=.")
    packed = buckets is None and label is None
    length = check_count("length", _DEFAULT_LENGTH if length is None else length)
    if isinstance(buckets, str):
        check_choice("buckets", buckets, ["auto"])
        buckets = None
    documents = documents or ("files" if packed else "lines")
    check_choice("documents", documents, _DOCUMENT_BREAKS)
    encode, end = encoder_of(tokenizer, end_token)
    if end is None and label is None:
        raise Error("This tokenizer names no token to end a document with. Pass end_token=.")
    end = end or 0

    labels, names = None, None
    if column is None:
        name, texts = _from_files(source, _DOCUMENT_BREAKS[documents], encoding)
    else:
        name, texts, labels, names = _from_table(source, column, label, classes, encoding)
    if not any(texts):
        raise Error(f"{name} holds no text. Check the source.")
    parts = [encode(document) for document in texts]
    # A labelled text that is empty is still an example.
    parts = [
        p if label and len(p) else np.append(p, np.array(end, np.min_scalar_type(end)))
        for p in parts
    ]
    if packed:
        rows = _packed(np.concatenate(parts), length, end)
    else:
        rows = bucketed(parts, labels, buckets, truncate, predict_next=label is None, padding=end)
    return Dataset(rows, name, names, _named=True)


def _packed(tokens: np.ndarray, length: int, padding: int) -> Bucketed:
    """Every token but the first is a label exactly once. Only the last example has padding."""
    starts = np.arange(0, len(tokens) - 1, length)
    lengths = np.minimum(length, len(tokens) - 1 - starts)
    return Bucketed(tokens, starts, lengths, np.full(len(starts), length), None, True, padding)


def encoder_of(tokenizer: Any, end: int | None) -> tuple[Callable[[str], np.ndarray], int | None]:
    """From text to ids, and the token that ends a document: `end`, or the tokenizer's own."""
    end = None if end is None else check_count("end_token", end, minimum=0)
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return lambda document: np.frombuffer(document.encode(), np.uint8), end or 0
    function = None if isinstance(tokenizer, str) else getattr(tokenizer, "encode", tokenizer)
    if not callable(function):
        raise Error(
            f'tokenizer={tokenizer!r:.60} is not "bytes", a function from text to ids, or an '
            "object with .encode. Load the tokenizer, and pass that."
        )
    # tiktoken's encode refuses text that spells a special token.
    function = getattr(tokenizer, "encode_ordinary", function)
    for name in ("eos_token_id", "eot_token", "eos_id"):  # Transformers, tiktoken, SentencePiece.
        own = getattr(tokenizer, name, None)
        own = own() if callable(own) else own
        end = own if end is None and isinstance(own, int) and own >= 0 else end

    def encode(document: str) -> np.ndarray:
        result = function(document)
        ids = np.asarray(getattr(result, "ids", result))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise Error(f"The tokenizer gave {result!r:.60}. It must give a list of whole numbers.")
        return ids.astype(np.int32)

    return encode, end


def _from_files(source: Any, breaks: str | None, encoding: str | None) -> tuple[str, list[str]]:
    paths = files.expand(source, lambda name: files.suffix_of(name) in files.TEXT_SUFFIXES)
    texts, empty, size = [], [], 0
    too_large = "for text in memory. Tokenize it into shards, and stream those."
    for path in paths:
        content = files.read_bytes(path, LARGEST_TEXT_BYTES, too_large)
        if (size := size + len(content)) > LARGEST_TEXT_BYTES:
            raise Error(
                f"These files are over the limit of {LARGEST_TEXT_BYTES >> 30} GiB {too_large}"
            )
        whole = decode_text(files.shown(path), content, encoding).rstrip("\x1a")
        whole = whole.replace("\r\n", "\n").replace("\r", "\n")
        pieces = [whole] if breaks is None else re.split(breaks, whole.strip("\n"))
        texts += [piece for piece in pieces if piece.strip()]
        empty += [] if whole.strip() else [files.shown(path)]
    if empty and texts:
        warn(f"{len(empty):,} of {len(paths):,} files hold no text, such as {empty[0]}.")
    return files.name_of(paths), texts


def _from_table(
    source: Any, column: str, label: str | None, classes: Any, encoding: str | None
) -> tuple[str, list[str], np.ndarray | None, tuple[str, ...] | None]:
    from tpukit.data.tables.reading import Layout, read_cells
    from tpukit.data.tables.targets import read_labels

    cells = read_cells(source, Layout(encoding=encoding))
    cells.warn_of_notes()
    texts = cells.text(cells.need(column, "to hold the text")).to_pylist()
    if label is not None:
        return cells.name, texts, *read_labels(cells, cells.need(label, "to be the label"), classes)
    if blank := texts.count(""):
        warn(f"{blank:,} of {len(texts):,} rows of {cells.name} hold no text, and were left out.")
    return cells.name, [document for document in texts if document], None, None
