"""Run code that was written for Ray Tune: its functions, its Trainable classes and RLlib's algorithms."""
