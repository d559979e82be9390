name: transformer
trainable: train.py:Digits
metric: val_loss
mode: min
epochs: 27
trials: 24
patience: 8
scheduler: {type: asha, grace: 3}
space:
  lr: {loguniform: [1e-3, 2e-2]}
  weight_decay: {loguniform: [1e-4, 1e-1]}
  dropout: {uniform: [0, 0.2]}
  width: {choice: [32, 64]}
  layers: {int: [1, 3]}
  accumulate: {choice: [1, 2]}
