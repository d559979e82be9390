"""What tunekit relies on in torch's private names."""

import pytest
import torch
from torch.utils.data import _utils, dataloader

from tunekit.training import torch_private
from tunekit.training.pytorch import gradients

pytestmark = pytest.mark.slow


def test_a_compiled_model_is_unwrapped():
    model = torch.nn.Linear(1, 1)

    assert torch_private.unwrapped(torch.compile(torch.nn.DataParallel(model), backend="eager")) is model


def test_the_scalers_kernel_finds_an_infinity():
    found = torch.zeros(())

    torch_private.finite_check()([torch.tensor([1, torch.inf])], found, torch.ones(()))

    assert found


def test_without_the_kernel_the_norm_finds_a_bad_gradient(monkeypatch):
    monkeypatch.delattr(torch, "_amp_foreach_non_finite_check_and_unscale_")
    monkeypatch.setattr(gradients, "_FINITE_CHECK", torch_private.finite_check())
    good, bad = torch.zeros(1), torch.zeros(1)
    good.grad, bad.grad = torch.ones(1), torch.tensor([torch.nan])

    assert list(map(id, gradients.with_bad_gradients([good, bad]))) == [id(bad)]


def test_the_functions_by_which_stacks_show_a_loader_keep_their_names():
    assert _utils.worker._worker_loop.__code__.co_name == "_worker_loop"
    assert dataloader._MultiProcessingDataLoaderIter._try_get_data.__code__.co_name == "_try_get_data"
