"""Open a trial's working folder for each attempt, and look after what earlier attempts have left in it."""
