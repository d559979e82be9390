import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tunekit.tracking.names import Names

pytestmark = pytest.mark.slow

awkward = st.lists(st.sampled_from([*"./@%_ :\\\n2aé", "..", "_at_", "_2", "x" * 238]), max_size=6).map("".join)
name_lists = st.lists(awkward | st.text(), max_size=12)


@given(name_lists)
@example(["recall@5", "recall_at_5", "recall_at_5_2", "", ".", "..", "/", "a/", "a//b", "a/../b", "a\n"])
@example(["x" * 300, "x" * 301, "x" * 239 + "/y", "x" * 238 + "/.y", "/" * 300])
def test_mlflow_accepts_every_mapped_name_and_no_two_collide(written):
    from mlflow.utils.validation import _validate_metric, _validate_param

    names = Names()
    mapped = {name: names[name] for name in written}
    for name in mapped.values():
        _validate_metric(name, 1.0, 0, 0)
        assert _validate_param(name, "value").key == name
    assert len(set(mapped.values())) == len(mapped)
    assert {name: names[name] for name in reversed(written)} == mapped


@pytest.mark.parametrize("name", ["loss", "val/loss", "optimizer.lr", "top-1 accuracy", "stage:f1", "précision"])
def test_a_name_that_mlflow_accepts_is_unchanged(name):
    assert Names()[name] == name
