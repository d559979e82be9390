"""Adapters for Lightning, Hugging Face, Ray Tune and MLflow inside an attempt."""
