"""Fine-tune a pretrained sentence encoder as a classifier of texts. It needs the extra `text`.

    python fine_tune_text.py FILE

FILE is a CSV file with the columns text and label. Without one it learns which module a line of documentation is from.
"""

import csv
import importlib
import inspect
import sys

import numpy as np

import jitnet as jn

if len(sys.argv) > 1:
    with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:
    modules = map(importlib.import_module, ("asyncio", "logging", "math", "operator", "os"))
    members = ((module.__name__, each) for module in modules for _, each in inspect.getmembers(module, callable))
    rows = sorted({(each.__doc__.strip().partition("\n")[0], name) for name, each in members if each.__doc__})
texts, labels = zip(*rows, strict=True)
classes, y = np.unique(labels, return_inverse=True)

encoder = jn.load_encoder("sentence-transformers/all-MiniLM-L6-v2").add_adapters(rank=8)  # or all of it, at 1e-4
net = jn.Sequential([encoder.net, jn.Dense(len(classes), name="head")], encoder.net.input_shape, seed=0)
optimizer = jn.AdamW(jn.OneCycle(2e-3), clip_norm=1, per_layer={"head": jn.OneCycle(5e-2)})
trainer = jn.Trainer(net, optimizer=optimizer)
history = trainer.fit(encoder.tokenize(texts), y, epochs=3, batch_size=16, validation=0.25)

print(f"Share of the commonest class: {np.bincount(y).max() / len(y):.3f}")
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
