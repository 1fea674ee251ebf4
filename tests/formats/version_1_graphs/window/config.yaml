data: ../sales.csv
target: price
task: regression
window: 3
scaling: window
encoding: utf-8
validation: 0.2
model:
- {type: gru, units: 2, timescale: 3}
- {type: dense, units: 1, init: zeros}
loss: mse
optimizer: {type: adamw, clip_norm: 1.0}
lr: 0.01
schedule: one_cycle
algorithm: bptt
epochs: 3
batch_size: 32
metrics: [rmse, mae, r2]
callbacks:
- {type: early_stopping, patience: 10}
seed: 0
dtype: float32
precision: full
device: cpu
threads: 2
