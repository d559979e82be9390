name: script
command: python train.py --epochs {epochs} --seed {seed}
metric: val_loss
mode: min
epochs: 20
trials: 20
space:
  lr: {loguniform: [1e-2, 0.5]}
  depth: {int: [1, 5]}
  subsample: {uniform: [0.3, 1]}
  all-features: {choice: [true, false]}
