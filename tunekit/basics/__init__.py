"""Errors, units, config values and secrets, which nearly every package uses."""
