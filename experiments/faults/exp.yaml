name: faults
trainable: train.py:train
metric: loss
mode: min
epochs: 20
scheduler: none
space:
  fault: {grid: [none, hang, stale, leak, diverge]}
watchdog:         # The hang is found with no setting. These two only keep the tour short.
  stale: 10s
  memory: 700MB
