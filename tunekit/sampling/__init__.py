"""This package chooses each trial's config.

`Sampler` keeps the rules that hold under every method, such as grids, `start_with` and `require`. It asks a `Proposer`,
which is one method, such as random search or TPE.
"""
