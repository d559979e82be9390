name: language
trainable: train.py:train
metric: val_loss
mode: min
steps: &steps 270
trials: 12
space:
  steps: *steps  # The learning-rate schedule is spread over them.
  lr: {loguniform: [1e-4, 3e-2]}
  warmup: {uniform: [0.02, 0.3]}
  weight_decay: {loguniform: [1e-3, 1]}
