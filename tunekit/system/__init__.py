"""This package deals with processes, sockets, files and time. Nothing here knows what a search is."""
