"""This package has the watchdog's limits, verdicts and diagnoses. They are pure rules, and the time is passed in."""
