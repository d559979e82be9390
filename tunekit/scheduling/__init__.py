"""Decide which trial runs next, which is pruned, and when the search ends. Knows nothing of Ray."""
