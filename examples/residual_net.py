"""A small residual network, built as a graph."""

import jitnet as jn


def convolve(x, filters, size=3, stride=1):
    return jn.BatchNorm()(jn.Conv2D(filters, size, stride=stride, padding="same", bias=False)(x))


def residual_block(x, filters, stride=1):
    y = convolve(jn.ReLU()(convolve(x, filters, stride=stride)), filters)
    shortcut = x if x.shape == y.shape else convolve(x, filters, 1, stride)
    return jn.ReLU()(jn.Add()([shortcut, y]))


image = jn.Input((8, 8, 1))
features = residual_block(residual_block(jn.ReLU()(convolve(image, 16)), 16), 32, stride=2)
net = jn.Graph(image, jn.Dense(10)(jn.GlobalAvgPool()(features)), seed=0)
print(net.summary())

x, y = jn.load_digits()
optimizer = jn.SGD(jn.CosineDecay(0.1, warmup=1, unit="epochs"), 0.9, weight_decay=1e-4, decay_biases=False)
history = jn.Trainer(net, optimizer=optimizer).fit(x / 16, y, epochs=10, validation=0.2)
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
