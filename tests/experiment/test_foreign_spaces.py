"""A space in another tool's words is searched, or refused with the form to write."""

import random
import statistics

import numpy as np
import pytest
from scipy import stats

from tunekit.basics.errors import InputError
from tunekit.experiment.space.foreign_spellings import own_spelling
from tunekit.experiment.space.parsing import parse_space
from tunekit.experiment.space.quantiles import draw_at, quantile
from tunekit.model.require import meets


@pytest.mark.parametrize(
    ("written", "spelling"),
    [
        ({"distribution": "log_uniform_values", "min": 0.001, "max": 0.1}, "{loguniform: [0.001, 0.1]}"),
        ({"min": 1, "max": 4}, "{int: [1, 4]}"),
        ({"values": [1, 2]}, "{choice: [1, 2]}"),
        ("choice(a, b)", "{choice: [a, b]}"),
    ],
)
def test_another_tools_range_is_refused_with_our_spelling(written, spelling):
    with pytest.raises(InputError) as refused:
        parse_space({"lr": written})

    assert spelling in str(refused.value)
    assert parse_space({"lr": {"value": written}}).config({}) == {"lr": written}


@pytest.mark.parametrize(
    "frozen",
    [stats.loguniform(1e-3, 1e2), stats.uniform(2, 3), stats.randint(1, 5), stats.expon(scale=9), stats.poisson(4)],
)
def test_scipys_distributions_are_ranges(frozen):
    [param], generator = parse_space({"x": frozen, "constant": 1}).params, random.Random(0)

    draws = [draw_at(param.domain, generator.random()) for _ in range(2000)]

    assert {type(draw) for draw in draws} == {int if hasattr(frozen, "pmf") else float}
    assert frozen.support()[0] <= min(draws) <= max(draws) <= frozen.support()[1]
    assert statistics.fmean(draws) == pytest.approx(frozen.mean(), rel=0.1)
    assert draw_at(param.domain, quantile(param.domain, draws[0]) - 1e-12) == pytest.approx(draws[0])


@pytest.mark.parametrize(
    "written", [{"C": stats.expon(), "scale": [object(), object()]}, {"C": np.logspace(-2, 2, 5), "kernel": ["rbf"]}]
)
def test_scikit_learns_lists_are_refused_with_the_form(written):
    with pytest.raises(InputError, match=r'scikit-learn.*\n.*"choice"'):
        parse_space(written)


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        ("a + b == 0.3", True),
        ("a + b != 0.3", False),
        ("a + b <= 0.3", True),
        ("a + b > 0.3", False),
        ("0.3 % a == 0", True),
        ("a + b - 0.3 == 0", True),
        ("a == 0.1001", False),
        ("tiny == 2 * tiny", False),
        ("big == big + 1", False),
        ("7 % 2 == 1", True),
    ],
)
def test_in_a_rule_floats_that_differ_by_rounding_are_equal(rule, holds):
    assert meets([rule], {"a": 0.1, "b": 0.2, "tiny": 1e-20, "big": 10**12}) == holds


@pytest.mark.parametrize(
    ("written", "spelling"),
    [
        ("range(0, 10, 2)", "{int: [0, 9], step: 2}"),
        ({"_type": "randint", "_value": [0, 10]}, "{int: [0, 9]}"),
        ({"low": 0, "high": 10, "step": 2}, "{int: [0, 10], step: 2}"),
        ({"_type": "normal", "_value": [0, 1]}, "{normal: [0, 1]}"),
    ],
)
def test_the_fix_for_another_tools_range_has_the_same_values(written, spelling):
    assert own_spelling(written) == spelling
