"""Give a restarted trial the batches that one which ran straight through would get.

A pass over a loader begins again from the random state that it first began from, and skips what it had given.
"""

import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

from tunekit.standalone.imports import when_imported
from tunekit.training.state.randomness import as_text, as_torch_state, random_state, set_random_state
from tunekit.training.torch_private import has_waiting_workers, stop_waiting_workers

_DEEPEST_WRAPPING = 6

Allow = Callable[[str], AbstractContextManager[None]]
Place = dict[str, Any]


class Obstacle(NamedTuple):
    problem: str
    fix: str


_A_CYCLE = Obstacle("`itertools.cycle` hides its place", "use a generator that loops over the loader for ever")
_TAKEN_AHEAD = Obstacle("each batch is taken before its turn begins", "take the turn first, as in zip(turns, batches)")
_SEEDED_BY_A_COUNT = Obstacle(
    "a generator function seeds each pass over the data, and its count cannot be restored",
    "seed the loader's generator once",
)


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def order_state(loader: Any) -> dict[str, Any]:
    """The random state and the loader's own generators, as plain JSON values."""
    return {"random": random_state(), "own": [as_text(each.get_state()) for each in generators_of(loader)]}


def set_order_state(loader: Any, state: dict[str, Any]) -> None:
    set_random_state(state["random"])
    for generator, own in zip(generators_of(loader), state["own"], strict=False):
        generator.set_state(as_torch_state(own))


def generators_of(loader: Any) -> list[Any]:
    generators = (getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader)))
    return [each for each in generators if isinstance(each, sys.modules["torch"].Generator)]


class Pass:
    """An iterator over a loader that knows its place, and can go to it in another process."""

    def __init__(self, loader: Any, begin: Callable[[Any], Iterator[Any]] = iter) -> None:
        self.loader, self._begin = loader, begin
        self._batches: Any = None
        self._place: Place = {}

    def start(self) -> None:
        self._place = {"taken": 0, "at_start": order_state(self.loader), "workers": has_waiting_workers(self.loader)}
        self._batches = self._begin(self.loader)

    def place(self) -> Place:
        return self._place | {"own": order_state(self.loader)["own"]}

    def go_to(self, place: Place, allow: Allow) -> None:
        now = random_state()
        stop_waiting_workers(self.loader)
        if place["workers"]:  # Starting them takes a random number, which this pass did not take.
            self._begin(self.loader)
        set_order_state(self.loader, place["at_start"])
        self.start()
        set_order_state(self.loader, place.get("at_first_batch") or order_state(self.loader))
        with suppress(StopIteration):
            for _ in range(place["taken"]):
                with allow("10m"):
                    Pass.__next__(self)
        set_order_state(self.loader, {"random": now, "own": place["own"]})

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if not self._place:
            self.start()
        if not self._place["taken"]:  # Without workers, a sampler shuffles only now.
            self._place["at_first_batch"] = order_state(self.loader)
        batch = next(self._batches)
        self._place["taken"] += 1
        return batch


class OpenPasses:
    """The passes over DataLoaders that outlast a turn of the loop, however the code iterates.

    After a restart, a pass is known by its loader's shape and by the function that reads it.
    """

    def __init__(self, allow: Allow) -> None:
        self.turn: int | None = None
        self.saved: dict[str, list[Place]] = {}
        """The places that no pass has taken up yet."""
        self.has_restored = False
        self.checkpointed: list[Any] = []
        """The loop's objects, among which a StatefulDataLoader keeps its own place."""
        self.epochs_ahead: dict[str, int] = {}
        """After a restart the code counts its passes from 0 again, and gives that count to `set_epoch`."""
        self.awaits_the_first_turn = False
        self.obstacle: Obstacle | None = None
        """Why the place in the data cannot be restored any more."""
        self._allow = allow
        self._open: weakref.WeakSet[_OpenPass] = weakref.WeakSet()
        self._lasting: set[str] = set()
        self._first_turns: dict[str, int | None] = {}
        self._order_of_use: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._uses = itertools.count()

    def watch(self) -> None:
        def patch(module: str, name: str) -> None:
            kind = getattr(sys.modules[module], name)
            begin = kind.__iter__
            kind.__iter__ = lambda loader: _OpenPass(loader, begin, self)

        when_imported(plain := "torch.utils.data", partial(patch, plain, "DataLoader"))
        when_imported(stateful := "torchdata.stateful_dataloader", partial(patch, stateful, "StatefulDataLoader"))

    def places(self) -> dict[str, list[Place]]:
        places = {key: list(waiting) for key, waiting in self.saved.items() if waiting}
        for each in sorted(self._open, key=lambda each: (self._order_of_use[each.loader], each.first_turn)):
            if each.key in self._lasting:
                places.setdefault(each.key, []).append(each.place() | {"epoch": each.epoch})
        return places

    @property
    def can_restart(self) -> bool:
        """Only a later turn shows whether the code goes on with an iterator that it has kept, or makes another."""
        unproven = (each for each in self._open if each.key not in self._lasting)
        return not (self.obstacle or any(each.first_turn == self._first_turns[each.key] for each in unproven))

    def add(self, new: "_OpenPass") -> None:
        """At its first batch inside the loop."""
        self._first_turns.setdefault(new.key, new.first_turn)
        if any(new.loader is each for each in self.checkpointed):
            if self.has_restored and new.precedes_a_restore:
                new.start()
            return
        self._order_of_use.setdefault(new.loader, next(self._uses))
        self._open.add(new)
        if new.key in self._lasting and new.is_read_by_a_generator and new.was_newly_seeded:
            self.obstacle = _SEEDED_BY_A_COUNT
        if self.saved.get(new.key):
            self.lasts(new)
            self.epochs_ahead[new.key] = new.take_up(self.saved[new.key].pop(0), self._allow)
        elif ahead := self.epochs_ahead.get(new.key):
            new.set_epoch(new.epoch + ahead)

    def lasts(self, kept: "_OpenPass") -> None:
        if kept.key not in self._lasting:
            self._lasting.add(kept.key)
            if _is_in_a_cycle(kept):
                self.obstacle = _A_CYCLE
        if kept.is_ahead_of_the_loop:
            self.obstacle = _TAKEN_AHEAD

    def remove(self, ended: "_OpenPass") -> None:
        self._open.discard(ended)


class _OpenPass(Pass):
    """What `iter(loader)` gives inside a trial."""

    def __init__(self, loader: Any, begin: Callable[[Any], Iterator[Any]], passes: OpenPasses) -> None:
        super().__init__(loader, begin)
        self._passes, self.first_turn, self.precedes_a_restore = passes, passes.turn, not passes.has_restored
        self.key, self._may_be_counted = "", False
        self.is_ahead_of_the_loop = self.is_read_by_a_generator = False
        self.was_newly_seeded = any(map(_is_newly_seeded, generators_of(loader)))
        counting = [each for each in samplers_of(loader) if hasattr(each, "set_epoch") and hasattr(each, "epoch")]
        self._sampler = counting[0] if counting else None
        self.epoch: int = counting[0].epoch if counting else 0
        if not (any(passes.saved.values()) or any(passes.epochs_ahead.values())):  # Else its key decides how it starts.
            self.start()

    def set_epoch(self, epoch: int) -> None:
        if self._sampler is not None:
            self._sampler.set_epoch(epoch)
            self.epoch = epoch

    def take_up(self, place: Place, allow: Allow) -> int:
        """Returns how far its epoch is ahead of the code's count."""
        counted, length = self.epoch, self._length()
        self.set_epoch(place["epoch"])
        # A loader that repeats itself without end is not replayed from the start of the training.
        self.go_to(place | {"taken": (place["taken"] - 1) % length + 1} if length else place, allow)
        if place["taken"] == length and self._may_be_counted:  # Such code has asked for the next pass already.
            self.set_epoch(counted)
            self.start()
        return self.epoch - counted

    def __next__(self) -> Any:
        passes = self._passes
        self.is_ahead_of_the_loop |= passes.awaits_the_first_turn
        if passes.turn is not None and not self.key:
            reader, loader = sys._getframe(1).f_code, self.loader
            shape = type(loader.dataset).__name__, type(loader.sampler).__name__, loader.batch_size, self._length()
            self.key = f"{reader.co_name} {shape}"
            self.is_read_by_a_generator = bool(reader.co_flags & inspect.CO_GENERATOR)
            self._may_be_counted = not (self.precedes_a_restore or self.is_read_by_a_generator)
            passes.add(self)
        if self.key and passes.turn != self.first_turn:
            passes.lasts(self)
        try:
            return super().__next__()
        except StopIteration:
            passes.remove(self)
            raise

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def _length(self) -> int | None:
        is_a_stream = isinstance(self.loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
        with suppress(TypeError, NotImplementedError):
            return None if is_a_stream else len(self.loader)
        return None


def _is_in_a_cycle(batches: Pass) -> bool:
    """`itertools.cycle` repeats its first pass from memory, at a place that cannot be read."""
    cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    return any(each is batches for each in held_by(cycles))


def _is_newly_seeded(generator: Any) -> bool:
    unused = sys.modules["torch"].Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(generator.get_state().equal(unused.get_state()))


def reads_a_loader(iterator: Any) -> bool:
    return any(type(each) is _OpenPass for each in held_by([iterator]))


def held_by(iterators: list[Any]) -> Iterator[Any]:
    """Return these and the iterators that they read from, as through `zip`, a generator or an attribute."""
    for _ in range(_DEEPEST_WRAPPING):
        yield from iterators
        attributes = (getattr(each, "__dict__", {}).values() for each in iterators)
        held = [*gc.get_referents(*iterators), *itertools.chain(*attributes)]
        iterators = [each for each in held if issubclass(type(each), Iterator | tuple)]
