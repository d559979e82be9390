name: forecast
trainable: train.py:train
metric: val_mae
mode: min
epochs: 18
trials: 24
patience: 5
space:
  lr: {loguniform: [1e-3, 3e-2]}
  hidden: {choice: [32, 64]}
  window: {choice: [24, 48]}
  batch_size: {choice: [64, 128]}
