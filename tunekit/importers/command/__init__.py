"""Guess an experiment from what a command was seen to do. Here tunekit may guess, as the user reads the result."""
