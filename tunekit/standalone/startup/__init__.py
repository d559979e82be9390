"""This folder is on a trial's PYTHONPATH, so that each Python of the trial runs its `sitecustomize.py`."""
