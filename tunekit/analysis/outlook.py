"""Say whether more is worth it: what doubling the search is likely to gain, in the metric's own units.

The best scores of a search lie far apart while there is much left to find, and close together once there is not. So
the gain is forecast from their spread. benchmarks/outlook.py tests the forecast, and shows what constants would fit.
"""

import math
from statistics import fmean
from typing import Any

from tunekit.analysis.wording import number
from tunekit.model.search_record import SearchRecord

EXPECTED_GAIN = 0.16
"""This is the mean gain from doubling a search, as a multiple of its `room_to_gain`."""
HIGH_GAIN = 0.53
"""Four in five doublings gain no more than this multiple. Over a third gain nothing, so the interval begins at 0."""
_LEADERS = 5
_FEWEST_TRIALS = 10
_WEIGHT_OF_THE_SPREAD = 0.7


def outlook_json(record: SearchRecord) -> dict[str, Any] | None:
    """Return the `gain` to expect and its 80% `interval`, or `None` if it is too early or nothing is left to try."""
    tried = record.trials_ended
    if record.has_a_population or record.reason == "space" or not _FEWEST_TRIALS <= tried < _size_of_the_space(record):
        return None
    scores = _scores_of_the_leaders(record)
    if len(scores) < _LEADERS or not all(map(math.isfinite, scores)):
        return None
    room = min(room_to_gain(scores), _distance_to_a_perfect_score(scores, record) / HIGH_GAIN)
    return {"gain": EXPECTED_GAIN * room, "interval": [0.0, HIGH_GAIN * room]}


def _size_of_the_space(record: SearchRecord) -> float:
    """Return how many configs a space of only choices and plain whole numbers has. Any other is taken for endless."""
    sizes = [
        len(form.get("grid") or form.get("choice") or ()) or _whole_numbers_in(form)
        for form in record.searched.values()
    ]
    return math.prod(sizes or [math.inf])


def _whole_numbers_in(form: dict[str, Any]) -> float:
    if "int" not in form:
        return math.inf
    low, high = form["int"]
    return int((high - low) // form.get("step", 1) + 1)


def room_to_gain(scores: list[float]) -> float:
    """Return how far the other leaders are behind the first on average, drawn towards the size of its score.

    A spread of so few scores is noisy, and in replays this geometric mean of the two forecasts better than either.
    """
    best, *others = scores
    spread = fmean(abs(score - best) for score in others)
    return float(spread**_WEIGHT_OF_THE_SPREAD * (abs(best) or spread) ** (1 - _WEIGHT_OF_THE_SPREAD))


def _scores_of_the_leaders(record: SearchRecord) -> list[float]:
    """Return the final scores of the best configs, best first. Only each one's first seed counts, so all are alike."""
    ended = (trial for trial in record.standing.eligible if trial.is_final and trial.length == record.axis.end)
    comparable = [trial for trial in ended if trial.final_score is not None]
    configs = record.standing.leaders(len(comparable), among=comparable)
    scores = [trial.curve.score for trial in configs if trial.curve.score is not None]
    return sorted(scores, key=record.objective.loss)[:_LEADERS]


def _distance_to_a_perfect_score(scores: list[float], record: SearchRecord) -> float:
    """Return how much can be gained at most, if the metric looks like an error above 0 or an accuracy."""
    if record.objective.mode == "min" and scores[0] >= 0:
        return scores[0]
    if record.objective.mode == "max" and 0 <= scores[0] <= 1:
        return 1 - scores[0]
    if record.objective.mode == "max" and "acc" in (record.objective.metric or "").lower() and scores[0] <= 100:
        return 100 - scores[0]
    return math.inf


def outlook_line(record: SearchRecord) -> str | None:
    """Return the outlook in words, with no more digits than such a forecast deserves."""
    outlook = outlook_json(record)
    if outlook is None:
        return None
    _, high = outlook["interval"]
    if high == 0:
        return "the best trials tie or are perfect, so twice the search is unlikely to gain anything"
    gain, high = (number(float(f"{value:.2g}")) for value in (outlook["gain"], high))
    return f"twice the search would gain about {gain} in {record.objective.metric} (80%: 0 to {high})"
