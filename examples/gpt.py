"""A small GPT that learns a text one character at a time, and then writes its own.

    python gpt.py TEXT_FILE [STEPS]

The sizes and the recipe are those that nanoGPT gives for a CPU. Without a file it learns from Python's help texts.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import jitnet as jn

WINDOW, WIDTH, BLOCKS, BATCH = 64, 128, 4, 12
text = Path(sys.argv[1]).read_text("utf-8-sig") if len(sys.argv) > 1 else "".join(topics.values())[:100_000]
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2000 if len(sys.argv) > 1 else 200
alphabet, codes = np.unique(list(text), return_inverse=True)
training, held_out = (
    np.lib.stride_tricks.sliding_window_view(each, WINDOW + 1) for each in np.split(codes, [len(codes) * 9 // 10])
)

blocks = [jn.TransformerBlock(4, 4 * WIDTH, causal=True, bias=False) for _ in range(BLOCKS)]
layers = [jn.Embedding(len(alphabet), WIDTH), jn.PositionEmbedding(WINDOW), *blocks, jn.LayerNorm(bias=False)]
net, rng = jn.Sequential([*layers, jn.Unembedding()], (None,), seed=0), np.random.default_rng(0)

# GPT-2's first weights: small, and smaller still in the layers that add to the residual stream
matrices = {key: value.shape for key, value in net.state_dict().items() if value.ndim == 2}
spreads = {key: 0.02 / (2 * BLOCKS) ** (0.5 * ("out_proj" in key or "linear2" in key)) for key in matrices}
net.load_state_dict({key: rng.normal(0, spreads[key], shape) for key, shape in matrices.items()}, strict=False)

rate = jn.CosineDecay(1e-3, warmup=100, final_lr=1e-4)
trainer = jn.Trainer(
    net, "cross_entropy", jn.AdamW(rate, (0.9, 0.99), weight_decay=0.1, decay_biases=False, clip_norm=1)
)
windows, checks = training[rng.integers(len(training), size=steps * BATCH)], held_out[::WINDOW]
history = trainer.fit(windows[:, :-1], windows[:, 1:], batch_size=BATCH, validation=(checks[:, :-1], checks[:, 1:]))

stream, written = net.stream(), [codes[0]]
while len(written) < 500:
    if len(written) % (WINDOW // 2) == 0:  # the positions would run out, so begin again from the latest half window
        stream.reset()
        for code in written[-WINDOW // 2 : -1]:
            stream.step(code)
    logits = stream.step(written[-1])
    written.append(np.argmax(logits / 0.8 + rng.gumbel(size=len(logits))))  # a draw from the softmax
print("".join(alphabet[written]))

shares = np.bincount(codes) / len(codes)
print(f"\nLoss by frequency alone: {-shares @ np.log(shares):.3f}")
print(f"Loss on the last tenth: {history['val_loss'][-1]:.3f}")
