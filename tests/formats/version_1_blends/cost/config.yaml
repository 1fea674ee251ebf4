data: ../visits.csv
target: cost
task: regression
drop: [outcome]
encoding: utf-8
validation: 0.0
folds: 2
split: auto
target_scale: log
blend: true
model: {type: tabular, units: 4, pieces: 4}
loss: mse
optimizer:
  type: muon
  weight_decay: 0.05
  decay_biases: false
  ns_steps: 3
  adjust_lr_fn: match_rms_adamw
  betas: [0.9, 0.95]
lr: 0.032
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
threads: 1
