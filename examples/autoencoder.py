"""A convolutional autoencoder whose decoder puts values back where the encoder's pooling found them."""

import jitnet as jn

images = jn.load_digits()[0] / 16
train, test = images[:1500], images[1500:]

net = jn.Sequential(
    [
        jn.Conv2D(16, 3, padding=1, activation="relu"),
        jn.MaxPool2D(2, name="pool"),
        jn.Flatten(),
        jn.Dense(16, name="code"),
        jn.Dense(4 * 4 * 16, activation="relu"),
        jn.Reshape((4, 4, 16)),
        jn.MaxUnpool2D("pool"),
        jn.ConvTranspose2D(1, 3, padding=1, activation="sigmoid"),
    ],
    input_shape=(8, 8, 1),
    seed=0,
)
trainer = jn.Trainer(net, "binary_cross_entropy", jn.Adam(jn.OneCycle(0.02)), metrics=["rmse"])
trainer.fit(train, train, epochs=20)

print(f"Test RMSE: {trainer.evaluate(test, test)['rmse']:.3f}")
print(f"RMSE of the mean image: {((test - train.mean(0)) ** 2).mean() ** 0.5:.3f}")
print("Codes:", net.up_to("code").predict(test).shape)
