"""Run any program as training code: give it its values, and read its reports from its output or its files."""
