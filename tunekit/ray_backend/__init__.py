"""Carry out the coordinator's decisions on Ray Tune. No other code on the driver's side imports Ray."""
