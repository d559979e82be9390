"""The experiment as the user writes it: the file, its keys and its space, and their validation."""
