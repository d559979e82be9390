"""Each framework has an adapter here. It runs inside an attempt, and turns the framework's calls into a session's."""
