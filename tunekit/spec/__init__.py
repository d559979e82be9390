"""What a search is: the experiment, its space, its events and its errors."""
