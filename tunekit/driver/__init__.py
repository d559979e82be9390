"""The loop that carries out the coordinator's decisions: it starts trials, watches their supervisors, and reaps them.

It runs on a `Backend`, and so knows nothing of Ray. `ray_backend` has the one that ships.
"""
