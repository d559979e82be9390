"""Both ways of checking gradients. For float32 this is the contract with a private kernel of torch."""

import pytest
import torch

from tunekit.training.pytorch.gradients import with_bad_gradients

KINDS = {
    "float32": lambda values: values,
    "transposed": lambda values: values.T,
    "bfloat16": lambda values: values.bfloat16(),
    "complex": lambda values: values.cfloat(),
    "sparse": lambda values: values.to_sparse(),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("value", "is_bad"), [(1e-40, False), (3e38, False), (torch.nan, True), (torch.inf, True), (-torch.inf, True)]
)
def test_only_the_bad_gradient_is_found_and_none_is_changed(kind, value, is_bad):
    values = torch.ones(9, 7)
    healthy, suspect = KINDS[kind](values.clone()), KINDS[kind](values.index_fill(0, torch.tensor(8), value))
    parameters = [torch.zeros(healthy.shape, dtype=healthy.dtype) for _ in range(3)]
    parameters[0].grad, parameters[2].grad = healthy, suspect
    before = suspect.clone()

    found = with_bad_gradients(parameters)

    assert list(map(id, found)) == [id(parameters[2])] * is_bad
    torch.testing.assert_close(parameters[2].grad, before, rtol=0, atol=0, equal_nan=True)


def test_parameters_without_gradients_pass():
    assert with_bad_gradients([torch.zeros(1)]) == []
