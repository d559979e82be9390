"""The loops that training code can have, as the attempt's own process runs them.

- `OwnLoop`: the code loops by itself, and only reports.
- `PlainLoop`: the code iterates over `trial.epochs` or `trial.steps`.
- `TrainerLoop`: a framework loops, and a callback of tunekit's follows it.

A loop *checks in* with the supervisor to save and to learn whether it goes on. It does so after each epoch or score, at
positions that the supervisor has named, and when that asks for attention. Any other step only touches shared memory.
"""
