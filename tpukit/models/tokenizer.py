"""GPT-2's tokenizer, on Hugging Face's tokenizers library."""

from collections.abc import Sequence
from typing import Any

from tpukit.errors import Error, require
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
    whole = hub.find(pretrained, "tokenizer.json")
    paths = [whole] if whole else [hub.find(pretrained, n) for n in ("vocab.json", "merges.txt")]
    if not (paths[0] and paths[-1]):
        raise Error(
            f"{pretrained} has neither tokenizer.json, nor vocab.json and merges.txt. If the model "
            "uses GPT-2's own tokens, call gpt2_tokenizer() without a name."
        )
    try:
        if whole:
            inner = library.Tokenizer.from_buffer(whole.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        else:
            inner = library.Tokenizer(library.models.BPE.from_file(*map(str, paths)))
            inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
            inner.decoder = library.decoders.ByteLevel()
    except Exception as error:  # It raises nothing narrower.
        raise hub.damaged(paths[0], error) from error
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
