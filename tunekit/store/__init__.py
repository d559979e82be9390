"""The search folder: journal, checkpoints and locks."""
