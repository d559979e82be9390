name: language
trainable: train.py:train
metric: val_loss
mode: min
steps: 270
trials: 12
space:
  lr: {loguniform: [1e-4, 3e-2]}
  warmup: {uniform: [0.02, 0.3]}
  weight_decay: {loguniform: [1e-3, 1]}
