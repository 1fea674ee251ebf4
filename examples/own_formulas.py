"""An activation and an optimizer from scalar functions. Both are compiled into kernels like the built-in ones."""

import jitnet as jn


@jn.activation(lambda x, frequency: 1 + jn.math.sin(2 * frequency * x))
def Snake(x, frequency=1.0):
    return x + jn.math.sin(frequency * x) ** 2 / frequency


@jn.update_rule
def Lion(w, g, mean, lr, beta1=0.9, beta2=0.99):
    return w - lr * jn.math.sign(beta1 * mean + (1 - beta1) * g), beta2 * mean + (1 - beta2) * g


net = jn.Sequential([jn.Flatten(), jn.Dense(128), Snake(frequency=2), jn.Dense(10)], input_shape=(8, 8, 1), seed=0)
print(f"Largest gradient error: {max(jn.check_gradients(net).values()):.1e}")

x, y = jn.load_digits()
trainer = jn.Trainer(net, optimizer=Lion(jn.CosineDecay(2e-3), decoupled_decay=0.1))
history = trainer.fit(x / 16, y, epochs=20, validation=0.2)
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
