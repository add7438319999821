"""What a network of two convolutions reaches on Fashion-MNIST's test set.

    python benchmarks/accuracy.py

The dataset's own table lists 0.916 for two convolutions with pooling. The test set is scored
once, at the end, and chooses nothing.
"""

import optax

import tpukit as tk

EPOCHS, BATCH = 5, 128

train, test = (tk.data.load("fashion_mnist", split=split) for split in ("train", "test"))
schedule = optax.cosine_onecycle_schedule(EPOCHS * len(train) // BATCH, 3e-3, pct_start=0.15)
run = tk.fit(tk.models.cnn(train), train, epochs=EPOCHS, batch_size=BATCH, learning_rate=schedule)
print(run.evaluate(test))
