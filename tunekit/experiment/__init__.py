"""This package reads and validates the experiment as the user writes it: the file, its keys and its space."""
