data: ../sales.csv
target: price
task: regression
window: 4
forecast: 2
season: 1
encoding: utf-8
validation: 0.2
model: {type: forecaster, units: 4, depth: 3, dropout: 0.1}
optimizer: {type: adamw, weight_decay: 0.1, decay_biases: false, clip_norm: 1.0}
lr: 0.003
schedule: one_cycle
algorithm: bptt
epochs: 3
batch_size: 32
callbacks: []
seed: 0
dtype: float32
precision: full
device: cpu
threads: 2
