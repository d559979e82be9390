"""The `tunekit` command. `main.py` declares the commands and their options, and the other modules carry them out."""
