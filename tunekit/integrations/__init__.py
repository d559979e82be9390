"""One adapter for each framework. Each runs inside an attempt, and turns its framework's calls into a session's."""
