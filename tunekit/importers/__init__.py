"""Read what other tools have written: a W&B sweep, or the best configs of an Optuna study."""
