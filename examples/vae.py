"""A variational autoencoder: a model with noise and several outputs, and a loss that uses them all."""

import numpy as np

import jitnet as jn
from jitnet import ops

CODE = 8


class Vae(jn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = jn.Sequential([jn.Dense(128, activation="relu"), jn.Dense(2 * CODE)], 64, seed=1)
        self.decoder = jn.Sequential([jn.Dense(128, activation="relu"), jn.Dense(64)], CODE, seed=2)

    def forward(self, x):
        mean, log_var = ops.split(self.encoder(x), 2, axis=1)
        z = mean + ops.random_normal_like(mean) * ops.exp(log_var / 2)
        return self.decoder(z), mean, log_var


def negative_elbo(outputs, target):
    logits, mean, log_var = outputs
    spread = ops.sum(ops.exp(log_var) + mean**2 - 1 - log_var, axis=1) / 2
    return ops.sum(ops.softplus(logits) - target * logits, axis=1) + spread


images = jn.load_digits()[0].reshape(-1, 64) > 8
x, model = jn.Input(64), Vae()
trainer = jn.Trainer(jn.Graph(x, model(x), seed=0), negative_elbo, jn.Adam(3e-3))
history = trainer.fit(images, images, epochs=40, batch_size=64, validation=0.15)

for row in model.decoder.predict([[1] + [0] * (CODE - 1)]).reshape(8, 8):
    print("".join("#" if logit > 0 else "." for logit in row))
shares = images.mean(0).clip(1e-3, 1)
independent = jn.BinaryCrossEntropy()(images * 0 + np.log(shares / (1 - shares)), images)
print(f"Nats an image, at most: {history['val_loss'][-1]:.1f}")
print(f"Nats with independent pixels: {64 * independent:.1f}")
