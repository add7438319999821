"""GPT-2's settings and weights, in the files that the transformers library writes."""

from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from tpukit.errors import Error
from tpukit.models import hub

# Each of our settings: its name there, and what transformers takes where a file leaves it out.
_SETTINGS = {
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "context": ("n_positions", 1024),
    "vocabulary": ("vocab_size", 50257),
    "epsilon": ("layer_norm_epsilon", 1e-5),
}
_FIXED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # All one function.
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_MODULES = {
    "tokens": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
_CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")


def read_settings(source: hub.Pretrained) -> dict[str, Any]:
    path = hub.need(source, "config.json")
    given = hub.read_json(path)
    if (kind := given.get("model_type")) != "gpt2":
        raise Error(
            f"{source} is not a GPT-2: its model_type is {kind!r}. Give one such as "
            '"openai-community/gpt2", or load this one with its own library.'
        )
    settings = {}
    for ours, (theirs, default) in _SETTINGS.items():
        settings[ours] = value = given.get(theirs, default)
        if type(value) is not type(default) or not value > 0:
            raise hub.damaged(path, f"{theirs} is {value!r}")
    for name, allowed in (_FIXED | {"n_inner": (4 * settings["width"], None)}).items():
        if given.get(name, allowed[0]) not in allowed:
            raise Error(
                f"{source} has {name}={given[name]!r}, and this GPT-2 has {allowed[0]!r}, so its "
                "outputs would be wrong. Load that model with transformers."
            )
    return settings


def read_weights(source: hub.Pretrained, layers: int, shapes: Any) -> Any:
    """The weights for a tree of shapes."""
    with ExitStack() as stack:
        unread = {}
        for path in hub.weight_files(source):
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except (OSError, SafetensorError) as error:
                raise hub.damaged(path, error) from error
            for name in list(file.keys()):
                if not name.endswith(_CAUSAL_MASKS):
                    unread[name.removeprefix("transformer.")] = file, name
        if head := unread.pop("lm_head.weight", None):
            unread.setdefault("wte.weight", head)  # One array, saved under either name or both.

        def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in unread:
                raise _mismatch(source, f"{name} is missing")
            file, stored = unread.pop(name)
            try:
                array = file.get_tensor(stored)
            except (AttributeError, TypeError, SafetensorError) as error:  # NumPy lacks the type.
                raise Error(
                    f"{source} has {name} as {file.get_slice(stored).get_dtype()}, which cannot be "
                    "read. Save the model in float32, float16 or bfloat16."
                ) from error
            if array.shape != shape or not jnp.issubdtype(array.dtype, jnp.floating):
                got = f"{array.dtype}{list(array.shape)}"
                raise _mismatch(source, f"{name} is {got}, not floats of shape {list(shape)}")
            return array.astype(np.float32, copy=False)

        def weight(path: Any, like: Any) -> jax.Array:
            parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
            module = next(_MODULES[part] for part in parts if part in _MODULES)
            name = f"{module}.{'bias' if 'bias' in parts else 'weight'}"
            if parts[0] != "blocks":
                return jnp.asarray(tensor(name, like.shape))
            if parts[1].isdigit():
                return jnp.asarray(tensor(f"h.{parts[1]}.{name}", like.shape))
            each = [tensor(f"h.{layer}.{name}", like.shape[1:]) for layer in range(layers)]
            return jnp.asarray(np.stack(each))

        weights = jax.tree.map_with_path(weight, shapes)
    if unread:
        raise _mismatch(source, f"{min(unread)} has no place in such a model")
    return weights


def _mismatch(source: hub.Pretrained, what: str) -> Error:
    return Error(
        f"The weights of {source} are not those of the GPT-2 language model that its config.json "
        f"describes: {what}. Download or save the model again."
    )
