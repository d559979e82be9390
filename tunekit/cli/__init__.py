"""The tunekit command."""
