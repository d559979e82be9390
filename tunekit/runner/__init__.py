"""The command's or notebook's side of a search: start the driver, follow it, and clean up."""
