"""Copy the journal to MLflow from a process of its own, so that no trial ever waits for a server.

`sync.py` keeps that process alive, `worker.py` is its loop, and `pusher.py` does the copying.
"""
