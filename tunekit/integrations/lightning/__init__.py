"""Run a Lightning Trainer as a trial."""
