"""Supervision and the journal inside a user's own Tuner: `wrap` and `Monitor`."""
