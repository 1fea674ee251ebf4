# Two convolutions for Fashion-MNIST, or any other folder of MNIST-style IDX files:
#   jitnet train examples/fashion_cnn.yaml --data /usr/share/datasets/fashion-mnist
model:
  - {type: conv2d, filters: 32, kernel_size: 3, padding: 1, activation: relu}
  - {type: max_pool2d, size: 2}
  - {type: conv2d, filters: 64, kernel_size: 3, padding: 1, activation: relu}
  - {type: max_pool2d, size: 2}
  - flatten
  - {type: dropout, rate: 0.25}
  - {type: dense, units: 128, activation: relu}
  - {type: dense, units: 10}
optimizer: adam
lr: 4e-3
schedule: one_cycle
epochs: 5
batch_size: 128
validation: 0.05
