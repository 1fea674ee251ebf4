"""A language model that predicts a text one character at a time, and then writes its own.

    python character_model.py TEXT_FILE [EPOCHS]

Without a file it learns from Python's built-in help texts.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import jitnet as jn

WINDOW = 128
text = Path(sys.argv[1]).read_text("utf-8-sig") if len(sys.argv) > 1 else "".join(topics.values())[:200_000]
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 2
alphabet, codes = np.unique(list(text), return_inverse=True)
usable = (len(codes) - 1) // WINDOW * WINDOW
x = codes[:usable].reshape(-1, WINDOW)
y = codes[1 : usable + 1].reshape(-1, WINDOW)

layers = [jn.Embedding(len(alphabet), 32), jn.LSTM(256, return_sequences=True), jn.Dense(len(alphabet))]
net = jn.Sequential(layers, (None,), seed=0)
trainer = jn.Trainer(net, "cross_entropy", jn.AdamW(jn.CosineDecay(0.01, warmup=20), weight_decay=0.1, clip_norm=1))
history = trainer.fit(x, y, epochs=epochs, batch_size=32, validation=0.1, split="last")

stream = net.stream()
rng = np.random.default_rng(0)
written = [codes[0]]
while len(written) < 300:
    logits = stream.step(written[-1])
    written.append(np.argmax(logits / 0.7 + rng.gumbel(size=len(logits))))  # a draw from the softmax
print("".join(alphabet[written]))

shares = np.bincount(codes) / len(codes)
print(f"\nBits a character, by frequency alone: {-shares @ np.log2(shares):.2f}")
print(f"Bits a character, on the last tenth: {history['val_loss'][-1] / np.log(2):.2f}")
