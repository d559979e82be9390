"""Find the passes over DataLoaders that outlast a turn of the loop, and resume them after a restart.

The code need not tell tunekit of its loaders, as `iter(loader)` is patched to give a pass that registers here. A
restarted process makes new iterators. So a pass is known by its *key*: the function that reads it, and its loader's
shape. A key is *lasting* once a pass with that key has been read in a later turn than it was made in. Only the places
of such passes are saved, which leaves out a validation that begins anew each time.
"""

import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from tunekit.standalone.imports import when_imported
from tunekit.training.state.loaders import Allow, Pass, PassPlace, generators_of, samplers_of

_DEEPEST_WRAPPING = 6
_LOADER_CLASSES = {"torch.utils.data": "DataLoader", "torchdata.stateful_dataloader": "StatefulDataLoader"}


class Obstacle(NamedTuple):
    """A reason why the place in the data cannot be restored, in the words of the user's warning."""

    problem: str
    fix: str


_A_CYCLE = Obstacle("`itertools.cycle` hides its place", "use a generator that loops over the loader for ever")
_TAKEN_AHEAD = Obstacle("each batch is taken before its turn begins", "take the turn first, as in zip(turns, batches)")
_SEEDED_BY_A_COUNT = Obstacle(
    "a generator function seeds each pass over the data, and its count cannot be restored",
    "seed the loader's generator once",
)


class OpenPasses:
    """The passes over DataLoaders that the code has begun to read inside the loop, and has not finished."""

    def __init__(self, allow: Allow) -> None:
        self.turn: int | None = None
        """The loop's current turn. It is `None` outside the loop, where passes are not followed."""
        self.awaits_the_first_turn = False
        """Whether the code has the loop's iterator, and has not yet taken a turn from it."""
        self.has_restored = False
        self.checkpointed: list[Any] = []
        """The loop's objects, among which a StatefulDataLoader keeps its own place."""
        self.obstacle: Obstacle | None = None
        self._allow = allow
        self._open: weakref.WeakSet[_OpenPass] = weakref.WeakSet()
        self._lasting_keys: set[str] = set()
        self._turn_of_the_first_pass: dict[str, int | None] = {}
        """For each key, the turn in which its first pass was made."""
        self._saved_places: dict[str, list[PassPlace]] = {}
        """For each key, the restored places that no pass has resumed yet."""
        self._epochs_ahead: dict[str, int] = {}
        """For each key, what to add to the count that the code gives to `set_epoch`, which a restart sets back to 0."""
        self._order_of_use: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._uses = itertools.count()

    def watch(self) -> None:
        """Make `iter(loader)` give a pass that registers here, for each class of loader once it is imported."""

        def patch(module: str, name: str) -> None:
            kind = getattr(sys.modules[module], name)
            begin = kind.__iter__
            kind.__iter__ = lambda loader: _OpenPass(loader, begin, self)

        for module, name in _LOADER_CLASSES.items():
            when_imported(module, partial(patch, module, name))

    def places(self) -> dict[str, list[PassPlace]]:
        """Return, by key, the places for a checkpoint: the restored ones that still wait, and the lasting passes'.

        Passes with the same key are listed in the order in which a restarted process will read them.
        """
        places = {key: list(waiting) for key, waiting in self._saved_places.items() if waiting}
        for each in sorted(self._open, key=self._order_of_reading):
            if each.key in self._lasting_keys:
                places.setdefault(each.key, []).append(each.place() | {"epoch": each.epoch})
        return places

    def restore(self, places: dict[str, list[PassPlace]]) -> None:
        """Keep the places from a checkpoint. Each is resumed when the code next reads a pass with its key."""
        self._saved_places = places
        self.has_restored = True

    @property
    def may_redirect_a_pass(self) -> bool:
        """Whether a new pass may have to resume a saved place, or to get another epoch than the code has set."""
        return any(self._saved_places.values()) or any(self._epochs_ahead.values())

    @property
    def can_restart(self) -> bool:
        """Whether a checkpoint that is saved now would hold the right place in the data."""
        return not self.obstacle and not any(map(self._may_turn_out_to_last, self._open))

    def add(self, new: "_OpenPass") -> None:
        """Register a pass at its first batch inside the loop, and send it to its saved place if it has one."""
        self._turn_of_the_first_pass.setdefault(new.key, new.made_in_turn)
        keeps_its_own_place = any(new.loader is each for each in self.checkpointed)
        if keeps_its_own_place:
            if self.has_restored and new.precedes_the_restore:
                new.start()  # The loader's restored state applies only to a new iterator.
            return
        self._order_of_use.setdefault(new.loader, next(self._uses))
        self._open.add(new)
        if new.key in self._lasting_keys and new.is_read_by_a_generator and new.was_newly_seeded:
            self.obstacle = _SEEDED_BY_A_COUNT
        self._redirect(new)

    def mark_as_lasting(self, kept: "_OpenPass") -> None:
        """Have checkpoints save the place of this pass, which outlasts a turn. If they cannot, `obstacle` says why."""
        if kept.key not in self._lasting_keys:
            self._lasting_keys.add(kept.key)
            if _is_in_a_cycle(kept):
                self.obstacle = _A_CYCLE
        if kept.is_ahead_of_the_loop:
            self.obstacle = _TAKEN_AHEAD

    def remove(self, ended: "_OpenPass") -> None:
        self._open.discard(ended)

    def _order_of_reading(self, open_pass: "_OpenPass") -> tuple[int, int]:
        """Sort passes by their loaders' first use, and then by age. One from before the loop is the oldest."""
        return self._order_of_use[open_pass.loader], -1 if open_pass.made_in_turn is None else open_pass.made_in_turn

    def _redirect(self, new: "_OpenPass") -> None:
        """After a restart, send the pass to its saved place. A later pass gets the epoch that it would have had."""
        if self._saved_places.get(new.key):
            self.mark_as_lasting(new)
            place = self._saved_places[new.key].pop(0)
            self._epochs_ahead[new.key] = new.resume(place, self._allow)
        elif self._epochs_ahead.get(new.key):
            new.set_epoch(new.epoch + self._epochs_ahead[new.key])

    def _may_turn_out_to_last(self, open_pass: "_OpenPass") -> bool:
        """Tell whether it is still unknown if this pass's place is needed.

        That is so for the first pass of a key. Only a later turn shows whether the code reads on, or makes another.
        """
        if open_pass.key in self._lasting_keys:
            return False
        return open_pass.made_in_turn == self._turn_of_the_first_pass[open_pass.key]


class _OpenPass(Pass):
    """What `iter(loader)` gives inside a trial."""

    def __init__(self, loader: Any, begin: Callable[[Any], Iterator[Any]], passes: OpenPasses) -> None:
        super().__init__(loader, begin)
        self._passes = passes
        self.key = ""
        """It is empty until the first batch is read inside the loop."""
        self.made_in_turn = passes.turn
        self.precedes_the_restore = not passes.has_restored
        self.is_ahead_of_the_loop = False
        """Whether it gave a batch before the loop gave its first turn, as in `zip(loader, trial.steps())`."""
        self.is_read_by_a_generator = False
        self.was_newly_seeded = any(map(_is_newly_seeded, generators_of(loader)))
        self._sampler = _sampler_with_an_epoch(loader)
        self.epoch: int = 0 if self._sampler is None else self._sampler.epoch
        # A pass that may be redirected starts only at its first batch, when its key is known.
        if not passes.may_redirect_a_pass:
            self.start()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch by which the sampler shuffles, if the loader has one like `DistributedSampler`."""
        if self._sampler is not None:
            self._sampler.set_epoch(epoch)
            self.epoch = epoch

    def resume(self, place: PassPlace, allow: Allow) -> int:
        """Go to a saved place, and return by how much its epoch is ahead of the one that the code has set."""
        epoch_of_the_code = self.epoch
        length = self._length()
        taken = place["taken"]
        if length:  # A loader that repeats itself without end is not replayed from the start of the training.
            taken = (taken - 1) % length + 1
        self.set_epoch(place["epoch"])
        self.go_to(place | {"taken": taken}, allow)
        if place["taken"] == length and self._may_be_meant_as_the_next_pass:
            self.set_epoch(epoch_of_the_code)
            self.start()
        return self.epoch - epoch_of_the_code

    @property
    def _may_be_meant_as_the_next_pass(self) -> bool:
        """Whether the code may have made this iterator because it has counted that the saved pass is used up.

        It does so in `if step % n == 1: batches = iter(loader)`. An iterator from before the restore, or one in a
        generator, is instead read until it ends, and only then replaced.
        """
        return not self.precedes_the_restore and not self.is_read_by_a_generator

    def __next__(self) -> Any:
        """Return the next batch, and register the pass at its first batch in the loop, so that a restart can resume it.

        It becomes lasting if it is read in a later turn than it was made in, and is forgotten once it is used up.
        """
        passes = self._passes
        if passes.awaits_the_first_turn:
            self.is_ahead_of_the_loop = True
        if passes.turn is not None and not self.key:
            self._register(reader=sys._getframe(1).f_code)
        if self.key and passes.turn != self.made_in_turn:
            passes.mark_as_lasting(self)
        try:
            return super().__next__()
        except StopIteration:
            passes.remove(self)
            raise

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """Pass anything else on to torch's own iterator, for which this one stands in."""
        return getattr(vars(self).get("_batches"), name)

    def _register(self, reader: CodeType) -> None:
        """Give this pass its key, which is the same after a restart, and add it to the open passes."""
        loader = self.loader
        shape = type(loader.dataset).__name__, type(loader.sampler).__name__, loader.batch_size, self._length()
        self.key = f"{reader.co_name} {shape}"
        self.is_read_by_a_generator = bool(reader.co_flags & inspect.CO_GENERATOR)
        self._passes.add(self)

    def _length(self) -> int | None:
        """Return the number of batches in a pass, or `None` if that is unknown, as it is for a stream.

        It tells loaders apart in a key, and bounds the batches that a restart must skip.
        """
        if isinstance(self.loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
            return None
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None


def _sampler_with_an_epoch(loader: Any) -> Any:
    """Return the loader's sampler that shuffles by an epoch, as `DistributedSampler` does, or `None`.

    A restart must give it the same epoch again to get the same order.
    """
    for sampler in samplers_of(loader):
        if hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch"):
            return sampler
    return None


def _is_in_a_cycle(batches: Pass) -> bool:
    """Tell whether `itertools.cycle` reads this pass. That repeats it from memory, at a place that cannot be read."""
    cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    return any(each is batches for each in with_their_sources(cycles))


def _is_newly_seeded(generator: Any) -> bool:
    """Tell whether no number has been drawn from this torch generator since it was last seeded.

    If the code seeds each pass anew inside a generator function, it does so by a count that a restart would lose.
    """
    unused = sys.modules["torch"].Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(generator.get_state().equal(unused.get_state()))


def reads_a_loader(iterator: Any) -> bool:
    """Tell whether this iterator is a pass over a DataLoader, or reads from one."""
    return any(type(each) is _OpenPass for each in with_their_sources([iterator]))


def with_their_sources(iterators: list[Any]) -> Iterator[Any]:
    """Yield these iterators and those that they read from, as through `zip`, a generator or an attribute.

    Python has no other way to ask what an iterator wraps than to follow what it refers to.
    """
    for _ in range(_DEEPEST_WRAPPING):
        yield from iterators
        held = gc.get_referents(*iterators)
        for each in iterators:
            held += getattr(each, "__dict__", {}).values()
        # `zip` keeps its iterators in a tuple.
        iterators = [each for each in held if issubclass(type(each), Iterator | tuple)]
