"""Choose each trial's config."""
