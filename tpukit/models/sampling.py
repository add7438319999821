"""Continuing a prompt, a token at a time, with each layer's keys and values cached."""

import math
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import Any

import jax
import numpy as np

from tpukit.data.texts import encoder_of
from tpukit.errors import Error, check_count

_SHORTEST_PADDING = 32


class Chooser:
    """Draws tokens on the host, so that no option is part of a compiled program."""

    def __init__(self, temperature: Any, top_k: int | None, top_p: Any, seed: int) -> None:
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise Error(f"temperature={temperature!r} must be a number, 0 or more.")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise Error(f"top_p={top_p!r} must be above 0 and at most 1.")
        self._temperature, self._top_p = temperature, top_p
        self._top_k = None if top_k is None else check_count("top_k", top_k)
        self._random = np.random.default_rng(check_count("seed", seed, minimum=0))

    def __call__(self, logits: np.ndarray) -> int:
        if not np.isfinite(logits).all():
            raise Error("The model's outputs are not finite. Load or train its weights again.")
        if self._temperature == 0:
            return int(logits.argmax())
        likeliest = np.argsort(-logits, kind="stable")[: self._top_k]
        shares = np.exp((logits[likeliest].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p is not None:
            shares = shares[: np.searchsorted(shares.cumsum(), self._top_p * shares.sum()) + 1]
        return int(likeliest[self._random.choice(len(shares), p=shares / shares.sum())])


def generate(
    model: Any, prompt: Any, tokenizer: Any, count: int, choose: Chooser, end: int | None
) -> Any:
    vocabulary, decode = model.config.vocabulary, None
    end = None if end is None else check_count("end_token", end, minimum=0)
    if isinstance(prompt, str):
        decode, vocabulary = _decoder(tokenizer, vocabulary)
        encode, end = encoder_of(tokenizer, end)
        # In training, a document's first token follows the end of the one before.
        ids = encode(prompt) if prompt or end is None else np.array([end])
    else:
        ids = np.asarray(prompt)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise Error(f"The prompt {prompt!r:.60} must be one text, or one list of token ids.")
    check_ids(ids, model.config.vocabulary)
    stream = _continuation(model, ids.tolist(), count, lambda logits: choose(logits[:vocabulary]))
    new = list(takewhile(lambda token: token != end, islice(stream, count)))
    if decode is None:
        return ids.tolist() + new
    return decode(ids.tolist() + new if prompt else new)


def check_ids(ids: np.ndarray, vocabulary: int) -> None:
    if (wrong := (ids < 0) | (ids.astype(np.int64) >= vocabulary)).any():
        raise Error(
            f"Got the token {ids[wrong][0]}, and the model's vocabulary is 0 to {vocabulary - 1}. "
            "Use the model's own tokenizer, or give a new model a larger vocabulary=."
        )


def _decoder(tokenizer: Any, vocabulary: int) -> tuple[Callable[[list[int]], str], int]:
    """From ids to text, and how many of the model's ids it knows: a vocabulary may be padded."""
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        if vocabulary > 256:
            raise Error(
                f"This model has {vocabulary:,} tokens, so its text is not bytes. Pass the "
                "tokenizer of its data, as in tokenizer=tk.models.gpt2_tokenizer()."
            )
        return lambda ids: bytes(ids).decode(errors="replace"), vocabulary
    if not callable(getattr(tokenizer, "decode", None)):
        raise Error(
            f"tokenizer={tokenizer!r:.60} has no .decode to make text with. Pass one that has, "
            "or give the prompt as a list of ids."
        )
    known = len(tokenizer) if hasattr(tokenizer, "__len__") else getattr(tokenizer, "n_vocab", None)
    return tokenizer.decode, known or vocabulary


@partial(jax.jit, donate_argnums=1)
def _extend(model: Any, cache: Any, tokens: Any, start: Any, last: Any) -> tuple[Any, Any]:
    return model._extend(cache, tokens, start, last)


def _continuation(
    model: Any, ids: list[int], count: int, choose: Callable[[np.ndarray], int]
) -> Iterator[int]:
    context = model.config.context

    def padded(length: int) -> int:
        """Powers of two, so that few programs are compiled."""
        return min(context, max(_SHORTEST_PADDING, 1 << (length - 1).bit_length()))

    room, ids = padded(len(ids) + count), ids[-context:]
    cache = model._empty_cache(room)
    while True:
        # What the padding leaves in the cache is overwritten before any token attends to it.
        prompt = np.pad(np.array(ids, np.int32), (0, padded(len(ids)) - len(ids)))
        cache, logits = _extend(model, cache, prompt, 0, len(ids) - 1)
        while True:
            ids.append(choose(np.asarray(logits)))
            yield ids[-1]
            if len(ids) > room:
                break
            cache, logits = _extend(model, cache, np.array(ids[-1:], np.int32), len(ids) - 1, 0)
        # Positions are absolute, so a full context cannot slide: start again from its later half.
        ids = ids[-max(1, context // 2) :]
