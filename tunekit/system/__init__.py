"""Processes, sockets, files and time. Nothing here knows what a search is."""
