"""The managed loop, the guards and the hooks for PyTorch."""
