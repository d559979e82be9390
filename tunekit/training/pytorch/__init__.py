"""This package holds the managed loop and the guards for PyTorch."""
