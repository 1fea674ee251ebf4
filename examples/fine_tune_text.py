"""Fine-tune a sentence encoder from PyTorch as a classifier of texts. It needs `pip install torch transformers`.

    python fine_tune_text.py FILE

FILE is a CSV file with the columns text and label. Without one it learns which module a line of documentation is from.
"""

import csv
import importlib
import inspect
import sys

import numpy as np
import transformers

import jitnet as jn

NAME = "sentence-transformers/all-MiniLM-L6-v2"

if len(sys.argv) > 1:
    with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:
    modules = map(importlib.import_module, ("asyncio", "logging", "math", "operator", "os"))
    members = ((module.__name__, each) for module in modules for _, each in inspect.getmembers(module, callable))
    rows = sorted({(each.__doc__.strip().partition("\n")[0], name) for name, each in members if each.__doc__})
texts, labels = zip(*rows, strict=True)
classes, y = np.unique(labels, return_inverse=True)
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(list(texts), truncation=True, max_length=128)["input_ids"]
x = list(map(np.array, tokens))  # each has its own length, so no mask is needed

module = transformers.AutoModel.from_pretrained(NAME, add_pooling_layer=False)
encoder = jn.from_torch(module, (None,), name="encoder", seed=0)
net = jn.Sequential([encoder, jn.GlobalAvgPool(), jn.Dense(len(classes), name="head")], (None,), seed=0)
optimizer = jn.AdamW(jn.OneCycle(1e-4), clip_norm=1, per_layer={"head": jn.OneCycle(1e-2)})
history = jn.Trainer(net, optimizer=optimizer).fit(x, y, epochs=3, batch_size=16, validation=0.25)

jn.to_torch(encoder, module)  # which now has the tuned weights, for save_pretrained
print(f"Share of the commonest class: {np.bincount(y).max() / len(y):.3f}")
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
