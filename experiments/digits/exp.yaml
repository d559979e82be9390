name: digits
trainable: train.py:train
metric: val_accuracy
mode: max
epochs: 27
trials: 100
space:
  lr: {loguniform: [1e-4, 1e-1]}
  weight_decay: {loguniform: [1e-6, 1e-1]}
  dropout: {uniform: [0, 0.5]}
  layers: {int: [1, 3]}
  hidden: {choice: [64, 128, 256]}
  batch_size: {choice: [16, 32, 64]}
