"""Limits, verdicts and diagnoses: pure rules over observations and a time that is passed in."""
