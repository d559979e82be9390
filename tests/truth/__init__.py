"""Whole searches, drawn from a seed, and held to what their training code wrote down.

| File | Job |
|---|---|
| `case.py` | Draws a search: the form of its code, its traits and its settings |
| `code/` | The training code, which writes the ledger |
| `steps.py` | What a user does to the search |
| `commands.py` | Run a command: the installed one, or in this process |
| `ledger.py`, `oracle.py` | What really happened, and the standing that follows from it |
| `trainings.py`, `history.py`, `pruning.py`, `views.py` | The checks after each command |
| `by_itself.py` | Runs a trial's code again without tunekit, and compares |
| `habits.py` | Draws single functions as people write them, for `test_by_itself.py` |

A new form of code is a file in `code/` and an entry of `case.FORMS`. A new step is a function under `@step`. A new
score rule is an entry of `oracle.RULES`.
"""
