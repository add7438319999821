"""`torch` and `nn` here import PyTorch at first use, so that collecting these tests does not."""

import importlib


class _Later:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        if name.startswith("_") or name == "pytestmark":  # pytest looks into every global.
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


torch, nn = _Later("torch"), _Later("torch.nn")
