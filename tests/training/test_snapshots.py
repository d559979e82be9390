"""The ways in which a GPU's tensors are copied and compared, tried on tensors of the CPU that claim to be CUDA's."""

import pytest

from tunekit.training.state import snapshots

pytestmark = pytest.mark.slow


@pytest.fixture
def torch(monkeypatch):
    import torch

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    return torch


@pytest.mark.parametrize(("may_pin", "room", "asked"), [(True, 3, 3), (True, 1, 2), (False, 3, 0)])
def test_memory_is_pinned_once_and_only_until_the_system_refuses(torch, monkeypatch, may_pin, room, asked):
    real, pinned = torch.empty_like, []

    def empty_like(tensor, device, pin_memory):
        pinned.append(pin_memory)
        if len(pinned) > room:
            raise RuntimeError("CUDA error: out of memory")
        return real(tensor, device=device)

    monkeypatch.setattr(torch, "empty_like", empty_like)
    state, buffers = [torch.zeros(2) for _ in range(3)], []

    for value in (1, 2):
        copy = snapshots.copied([each.fill_(value) for each in state], buffers, may_pin)
        for each in state:
            each.zero_()
        assert [each.tolist() for each in copy] == [[value, value]] * 3

    assert pinned == [True] * asked


@pytest.mark.parametrize("is_full", [False, True])
def test_a_change_in_any_piece_is_found_also_on_a_full_gpu(torch, monkeypatch, is_full):
    def run_out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(snapshots, "_BYTES_IN_A_PIECE", 8)
    if is_full:
        monkeypatch.setattr(snapshots, "_are_equal_on_its_device", run_out_of_memory)
    numbers = torch.arange(12.0)
    odd_ones = [numbers[3], numbers[::5][1:2], numbers > 0, numbers.view(3, 4).T, (numbers * 1j).conj()]

    for tensor in (numbers, numbers[5:], numbers.bfloat16(), torch.nn.Parameter(numbers), *odd_ones):
        copy = snapshots.copied(tensor, [])
        assert snapshots.are_equal(tensor, copy)
        copy.data[(-1,) * copy.dim()] = 0
        assert not snapshots.are_equal(tensor, copy)
    assert snapshots.are_equal(torch.zeros(0, 3), torch.zeros(0, 3))
