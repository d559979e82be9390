"""Run a Lightning Trainer as a trial. Every private name of Lightning's that this takes is used in this package."""
