"""Searches over recorded learning curves, in simulated time."""
