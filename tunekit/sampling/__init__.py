"""Choose each trial's config, with Optuna."""
