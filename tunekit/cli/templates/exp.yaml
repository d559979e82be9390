# yaml-language-server: $schema=experiment.schema.json
#
#   tunekit check exp.yaml     tries one epoch, and estimates the cost
#   tunekit search exp.yaml    runs the search; run again, it resumes

trainable: train.py:train    # the file, and the function in it
metric: val_loss             # one of the names that it reports
mode: min                    # or max
epochs: 9                    # no trial runs longer; poor ones are pruned sooner
trainings: 8                 # the budget, in full trainings; raise it to extend the search

# This becomes each trial's `config`.
space:
  lr: {loguniform: [1e-3, 1e-1]}
  layers: {int: [1, 3]}      # both ends are included
  hidden: {choice: [16, 32, 64]}
  optimizer: {choice: [adamw, sgd]}
  momentum: {uniform: [0.5, 0.95], step: 0.05, when: {optimizer: sgd}}
  batch_size: 32             # a constant

# Configs to try first. What one leaves out is sampled.
start_with:
  - {lr: 1e-3, optimizer: adamw}

# Optional, and there are more:
# defaults: {lr: 1e-3, layers: 2, hidden: 32, optimizer: adamw}  # what to beat
# time_budget: 10m           # end the search after this long
# target: 0.05               # or once a trial scores this well
# resources: {gpu: pack}  # several trials on a GPU; by default each has its own
# watchdog: {hang: 5m}       # by default, limits follow the trials' own pace
# mlflow: false              # by default, results also go to runs/mlflow.db
