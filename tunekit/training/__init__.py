"""What runs inside a trial's process, and what training code calls."""
