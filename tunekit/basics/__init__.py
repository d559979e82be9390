"""This package has what nearly every other one uses: errors, units, config values and secrets."""
