"""This package reads and writes the search folder: its journal, its checkpoints and its locks."""
