"""The first steps of an attempt's process: the fork, the import of the training code, and the call of it."""
