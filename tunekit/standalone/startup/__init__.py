"""On a trial's PYTHONPATH."""
