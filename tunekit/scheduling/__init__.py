"""This package decides which trial runs next, which is pruned, and when the search ends. It knows nothing of Ray."""
