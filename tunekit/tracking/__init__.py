"""Copy the journal to MLflow, from a process of its own."""
