"""Small Flax NNX models, sized from the data."""

from tpukit.models.small import CNN, MLP, cnn, mlp

__all__ = ["CNN", "MLP", "cnn", "mlp"]
