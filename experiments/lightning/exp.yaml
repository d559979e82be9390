name: lightning
trainable: train.py:train
metric: val_accuracy
mode: max
epochs: 12
trials: 20
space:
  lr: {loguniform: [1e-3, 3e-2]}
  channels: {choice: [8, 16, 32]}
  dropout: {uniform: [0, 0.5]}
  batch_size: {choice: [32, 64]}
