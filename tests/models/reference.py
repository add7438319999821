"""GPT-2 in NumPy and float64, on weights named as transformers names them."""

import json

import numpy as np
from safetensors.numpy import save_file

SETTINGS = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 40}


def random_weights():
    random, width = np.random.default_rng(0), SETTINGS["n_embd"]
    shapes = {"wte.weight": (40, width), "wpe.weight": (16, width)}
    modules = {"ln_f": (width,)}
    for layer in range(SETTINGS["n_layer"]):
        modules |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


WEIGHTS = random_weights()


def write_model(folder, weights=WEIGHTS, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"} | SETTINGS | settings))
    save_file(weights, folder / "model.safetensors")
    return folder


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def logits(tokens, weights=WEIGHTS):
    """Of one sequence."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def head(query, key, value):
        scores = query @ key.T / np.sqrt(query.shape[1])
        return np.exp(log_softmax(np.where(np.tri(len(query)), scores, -np.inf))) @ value

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(SETTINGS["n_layer"])):
        thirds = np.hsplit(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3)
        heads = map(head, *(np.hsplit(third, SETTINGS["n_head"]) for third in thirds))
        x = x + dense(f"{h}.attn.c_proj", np.hstack(list(heads)))
        y = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(f"{h}.mlp.c_proj", y)
    return norm("ln_f", x) @ w["wte.weight"].T
