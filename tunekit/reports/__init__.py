"""Turn what training code reports into a trial's history.

Each form of code has an *adapter*, which decides what a report is: a baseline, progress at some position, or a summary.
The centre, `Progress`, records what it is told, and knows nothing of the forms. `Reports` chooses the adapter.
"""
