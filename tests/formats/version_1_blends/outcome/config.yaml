data: ../visits.csv
target: outcome
task: classification
drop: [cost]
encoding: utf-8
validation: 0.2
quick: true
split: auto
target_scale: linear
blend: false
model:
- {type: dense, units: 4, activation: relu}
- {type: dense, units: 4, activation: relu}
- {type: dense, units: 2}
loss: cross_entropy
optimizer: {type: adamw, weight_decay: 0.1}
lr: 0.005
schedule: one_cycle
algorithm: bptt
epochs: 3
batch_size: 32
metrics: [accuracy]
callbacks:
- {type: early_stopping, patience: 10}
seed: 0
dtype: float32
precision: full
device: cpu
threads: 1
