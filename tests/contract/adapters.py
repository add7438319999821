"""The same few models in each framework. Each method gives `(model, options for fit)`."""

import numpy as np


class Flax:
    def linear(self, kernel, rate=0.1, *, numbers=False):
        import optax
        from flax import nnx

        model = nnx.Linear(
            *kernel.shape, rngs=nnx.Rngs(0), kernel_init=lambda *_: self._array(kernel)
        )
        return model, {"optimizer": optax.sgd(rate)}

    def _array(self, value):
        import jax.numpy as jnp

        return jnp.array(value, jnp.float32)

    def deep(self, *, noisy=False, rate=0.01, width=32):
        """4 features to 3 classes; `noisy` adds BatchNorm and dropout."""
        import optax
        from flax import nnx

        rngs = nnx.Rngs(0)
        noise = [nnx.BatchNorm(width, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
        model = nnx.Sequential(
            nnx.Linear(4, width, rngs=rngs),
            *(noise if noisy else []),
            nnx.relu,
            nnx.Linear(width, 3, rngs=rngs),
        )
        return model, {"optimizer": optax.adam(rate)}

    def sequences(self):
        """Any number of 4-feature rows to 3 classes."""
        from flax import nnx

        return nnx.Sequential(lambda x: x.mean(1), nnx.Linear(4, 3, rngs=nnx.Rngs(0))), {}

    def counting(self):
        import jax.numpy as jnp
        from flax import nnx

        class Counting(nnx.Linear):
            def __call__(self, x):
                self.count[...] += 1
                return super().__call__(x)

        model = Counting(4, 3, rngs=nnx.Rngs(0))
        model.count = nnx.Variable(jnp.int32(0))
        return model, {}

    def steps_taken(self, model):
        return int(model.count[...])

    def weights(self, model):
        """Kernels before biases, then statistics."""
        import jax
        from flax import nnx

        params, statistics = nnx.state(model, nnx.Param, nnx.BatchStat)
        leaves = sorted(jax.tree.leaves(params), key=lambda leaf: -leaf.ndim)
        return [np.array(leaf) for leaf in leaves + jax.tree.leaves(statistics)]


class Keras:
    def _compiled(self, layers, optimizer, *, shape=(4,), numbers=False):
        import keras

        model = keras.Sequential([keras.Input(shape), *layers])
        if numbers:
            model.compile(optimizer, "mse", metrics=["mae"])
        else:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=["accuracy"])
        return model, {}

    def linear(self, kernel, rate=0.1, *, numbers=False):
        import keras

        start = keras.initializers.Constant(np.asarray(kernel, np.float32))
        layer = keras.layers.Dense(kernel.shape[1], kernel_initializer=start)
        optimizer = keras.optimizers.SGD(rate)
        return self._compiled([layer], optimizer, shape=kernel.shape[:1], numbers=numbers)

    def deep(self, *, noisy=False, rate=0.01, width=32):
        import keras
        from keras import layers

        def dense(units, seed):
            return layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed))

        noise = [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5, seed=1)]
        stack = [dense(width, 1), *(noise if noisy else []), layers.ReLU(), dense(3, 2)]
        return self._compiled(stack, keras.optimizers.Adam(rate))

    def sequences(self):
        import keras

        layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)]
        return self._compiled(layers, "adam", shape=(None, 4))

    def counting(self):
        return self.linear(np.zeros((4, 3)))

    def steps_taken(self, model):
        return int(np.asarray(model.optimizer.iterations.value))

    def weights(self, model):
        return model.get_weights()


class Torch:
    def _with(self, model, kind, rate):
        import torch

        return model, {"optimizer": lambda weights: getattr(torch.optim, kind)(weights, rate)}

    def linear(self, kernel, rate=0.1, *, numbers=False):
        import torch

        model = torch.nn.Linear(*kernel.shape)
        weight = torch.tensor(kernel.T, dtype=torch.float32)
        model.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
        return self._with(model, "SGD", rate)

    def deep(self, *, noisy=False, rate=0.01, width=32):
        import torch
        from torch import nn

        torch.default_generator.manual_seed(0)
        noise = [nn.BatchNorm1d(width, momentum=0.5), nn.Dropout(0.5)] if noisy else []
        model = nn.Sequential(nn.Linear(4, width), *noise, nn.ReLU(), nn.Linear(width, 3))
        return self._with(model, "Adam", rate)

    def sequences(self):
        from torch import nn

        return nn.Sequential(nn.AdaptiveAvgPool2d((1, 4)), nn.Flatten(), nn.Linear(4, 3)), {}

    def counting(self):
        import torch

        class Counting(torch.nn.Linear):
            def forward(self, x):
                self.count = self.count + self.training  # A new tensor, as many modules make one.
                return super().forward(x)

        model = Counting(4, 3)
        model.register_buffer("count", torch.tensor(0))
        return model, {}

    def steps_taken(self, model):
        return int(model.count)

    def weights(self, model):
        tensors = [each for each in model.state_dict().values() if each.is_floating_point()]
        return [each.numpy().T.copy() for each in sorted(tensors, key=lambda each: -each.ndim)]
