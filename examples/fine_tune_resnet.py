"""Fine-tune ResNet-18 on a folder of images that has one folder for each class. It needs the extra `hub`.

    python fine_tune_resnet.py FOLDER [SIZE]

Without a folder it draws its own pictures of three shapes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import jitnet as jn


def draw_shapes(folder):
    rng = np.random.default_rng(0)
    for name, corners in {"triangle": 3, "square": 4, "disc": 40}.items():
        (folder / name).mkdir()
        for index in range(40):
            image = Image.fromarray(rng.integers(90, size=(80, 80, 3), dtype=np.uint8))
            circle = rng.integers((30, 30, 20), (50, 50, 30)).tolist()
            colour = rng.integers(120, 256, 3).tolist()
            ImageDraw.Draw(image).regular_polygon(circle, corners, int(rng.integers(360)), tuple(colour))
            image.save(folder / name / f"{index}.png")
    return folder


with tempfile.TemporaryDirectory() as scratch:
    folder = sys.argv[1] if len(sys.argv) > 1 else draw_shapes(Path(scratch))
    size = int(sys.argv[2]) if len(sys.argv) > 2 else 224 if len(sys.argv) > 1 else 64
    x, y, classes = jn.read_images(folder, size, channels=3)

resnet = jn.resnet18("timm/resnet18.a1_in1k", classes=len(classes), input_shape=x.shape[1:], seed=0, name="resnet")
as_imagenet = [jn.Rescale(1 / 255), jn.Standardize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
net = jn.Sequential([*as_imagenet, jn.Augment(flip=True, shift=size // 16), resnet], x.shape[1:], seed=0)

# The new last layer first, so that its random start does not disturb the rest; then the last stage with it
net.freeze().unfreeze("resnet.fc")
jn.Trainer(net, optimizer=jn.Adam(jn.OneCycle(1e-2))).fit(x, y, epochs=4, batch_size=16, validation=0.25)
resnet.unfreeze(*(layer.name for layer in resnet if layer.name.startswith("layer4") and "conv" in layer.name))
history = jn.Trainer(net, optimizer=jn.Adam(jn.OneCycle(1e-3))).fit(x, y, epochs=4, batch_size=16, validation=0.25)
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
