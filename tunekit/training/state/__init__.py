"""Save and restore the objects and the random state of a trial."""
