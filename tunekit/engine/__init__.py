"""Run a search on Ray Tune."""
