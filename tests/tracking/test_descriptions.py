"""Which descriptions of runs a sync may replace, in a store that an older release has filled."""

import pytest

pytestmark = pytest.mark.slow

LINK = "[The leaderboard](#/experiments/1/runs?viewStateShareKey=abc)"
FAILED = f"**Failed: exception.** `KeyError` · {LINK}  \n`failed`  \nThe stacks are in the artifact `incidents.txt`."


@pytest.mark.parametrize(
    ("description", "is_edited"),
    [("", False), (LINK, False), (FAILED, False), (f"{LINK} is wrong", True), (f"{FAILED} My fault.", True)],
)
def test_a_description_without_a_checksum_is_replaced_unless_a_user_has_written_in_it(description, is_edited):
    from tunekit.tracking.runs import _is_edited

    assert _is_edited(description, checksum="") == is_edited
