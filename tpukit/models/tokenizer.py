"""GPT-2's tokenizer, on Hugging Face's tokenizers library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpukit.errors import Error, require, warn
from tpukit.models import hub

_END = "<|endoftext|>"


class Tokenizer:
    """Text to token ids and back, for `data.text` and `generate`. `len` is its vocabulary."""

    def __init__(self, inner: Any, end: int) -> None:
        self._inner, self.eos_token_id = inner, end

    def encode(self, text: str) -> list[int]:
        """As in transformers, "<|endoftext|>" in a text is the token that ends a document."""
        return self._inner.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(map(int, ids)), skip_special_tokens=False)

    def __len__(self) -> int:
        return self._inner.get_vocab_size()

    def __repr__(self) -> str:
        return f"<Tokenizer of {len(self):,} tokens>"


def gpt2_tokenizer(pretrained: hub.Pretrained = "openai-community/gpt2") -> Tokenizer:
    """The tokenizer of a GPT-2 model, by its Hugging Face name or from its folder."""
    library = require("tokenizers", package='"tokenizers<1"', purpose="GPT-2's tokenizer")
    if not library.__version__.startswith("0."):
        raise Error(
            f"tokenizers {library.__version__} has an API that tpukit does not know yet. "
            'Run: pip install "tokenizers<1"'
        )
    if whole := hub.find(pretrained, "tokenizer.json"):
        inner = _from_whole(library, whole)
    elif (vocabulary := hub.find(pretrained, "vocab.json")) and (
        merges := hub.find(pretrained, "merges.txt")
    ):
        inner = _from_parts(library, vocabulary, merges)
    else:
        raise Error(
            f"{pretrained} has neither tokenizer.json, nor vocab.json and merges.txt. If the model "
            "uses GPT-2's own tokens, call gpt2_tokenizer() without a name."
        )
    # Settings left in the file by its last user would cut every document short.
    inner.no_truncation()
    inner.no_padding()
    end = inner.token_to_id(_END)
    if end is None:
        raise Error(
            f"The tokenizer of {pretrained} has no {_END}, so it is not GPT-2's. Load it with "
            "transformers.AutoTokenizer, which tk.data.text and generate take too."
        )
    inner.add_special_tokens([_END])
    return Tokenizer(inner, end)


def _from_whole(library: Any, path: Path) -> Any:
    try:
        return library.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # It raises nothing narrower.
        raise hub.damaged(path, error) from error


def _from_parts(library: Any, vocabulary: Path, merges: Path) -> Any:
    """The library's own reader stops at a byte-order mark, and does not say in which file."""
    ids = hub.read_json(vocabulary)
    for token, number in ids.items():
        if type(number) is not int or not 0 <= number < 2**32:
            raise hub.damaged(vocabulary, f"the id of {token!r} is {number!r}")
    inner = library.Tokenizer(library.models.BPE(ids, _read_merges(merges, ids)))
    inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = library.decoders.ByteLevel()
    return inner


def _read_merges(path: Path, ids: dict[str, int]) -> list[tuple[str, str]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise hub.damaged(path, error) from error
    pairs = []
    for number, line in enumerate(lines, 1):
        if (pair := tuple(line.split())) and not line.startswith("#version"):
            if len(pair) != 2 or not all(token in ids for token in (*pair, "".join(pair))):
                raise hub.damaged(path, f"line {number} does not join two tokens of vocab.json")
            pairs.append(pair)
    # A file that is cut short would still encode any text, into other tokens than the model knows.
    # Tokens are numbered in the order of their merges, so the next one must be no merge's result.
    made = [*map("".join, pairs), *(token for token in ids if len(token) == 1)]
    after = max(map(ids.__getitem__, made), default=-1) + 1
    token = next((token for token, number in ids.items() if number == after), "")
    if any(token[:cut] in ids and token[cut:] in ids for cut in range(1, len(token))):
        warn(  # No refusal, since someone may have added that word to the vocabulary.
            f"{path} ends before a merge that makes {token!r}. Unless that token was added by "
            "hand, the file is cut short and gives the wrong tokens: copy or download it again."
        )
    return pairs
