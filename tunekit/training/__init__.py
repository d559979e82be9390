"""This package runs inside a trial's process. It holds what training code calls, and what saves and restores it."""
