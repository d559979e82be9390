"""Show a search in the terminal, in a notebook, as a report, as JSON and as tables. All are read from the journal."""
