name: rllib
trainable: PPO
metric: env_runners/episode_return_mean
mode: max
epochs: 12
trials: 8
scheduler: {type: asha, grace: 3}  # The first returns say little.
space:
  env: CartPole-v1
  num_env_runners: 0  # Each one adds a CPU to what a trial reserves.
  train_batch_size_per_learner: 1024
  minibatch_size: 128
  num_epochs: 6
  lr: {loguniform: [1e-4, 3e-3]}
  gamma: {choice: [0.95, 0.99]}
  clip_param: {uniform: [0.1, 0.3]}
