"""Read from a function's bytecode which of its variables its loop may carry from one turn to the next.

A variable is *carried* if a turn can read it before assigning it, and if more than a log depends on it. Whatever is in
doubt counts as carried, and then makes the trial start over. The one guess on the other side is that a statement
such as `print(...)` or `logger.info(...)` has no effect on the training.
"""

import dis
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import NamedTuple

from tunekit.training.bytecode.statements import ENDS_A_PATH, Statement, assigned_by, read_by, statements_of

_MOVES_A_VALUE = ("STORE_", "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT", "BINARY_OP", "UNPACK_", "NOP")
_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", *ENDS_A_PATH)


class LoopVariables(NamedTuple):
    carried: frozenset[str]
    needed_afterwards: frozenset[str] = frozenset()
    """Each turn assigns these, and the code after the loop reads them. So a restart must run at least one turn."""
    attributes_set_first: frozenset[tuple[str, str]] = frozenset()
    """Each turn sets these before it can read them, as in `self.epoch = epoch`."""


@cache
def loop_variables(code: CodeType, offset: int) -> LoopVariables:
    """Sort out the variables of the `for` statement that takes its next item at this offset.

    Code that calls `next` itself has no such statement to read, so all its local variables count as carried.
    """
    instructions = list(dis.get_instructions(code))
    head = max(index for index, each in enumerate(instructions) if each.offset <= offset)
    if instructions[head].opname != "FOR_ITER":
        return LoopVariables(carried=frozenset(code.co_varnames))
    loop_end = instructions[head].argval
    statements = list(statements_of(instructions[head + 1 :]))
    # Inner functions can read and assign a cell variable at any time.
    cells = {*code.co_cellvars, *code.co_freevars}
    important = _variables_that_matter(statements, loop_end, cells)
    # No two runs repeat the reading of a clock, so a restart need not either.
    clocks = _assigned_in(each for each in statements if each.reads_a_clock)
    # A list that a turn only appends to has its value without one.
    assigned_in_the_loop = {
        name for each in instructions[head:] if each.offset < loop_end for name in assigned_by(each)
    }
    return LoopVariables(
        carried=frozenset((_read_first_in_a_turn(important, instructions, head) | cells) - clocks),
        needed_afterwards=frozenset(_read_first(assigned_in_the_loop & important, instructions, loop_end)),
        attributes_set_first=_attributes_set_first(statements),
    )


def _assigned_in(statements: Iterable[Statement]) -> set[str]:
    return {name for statement in statements for name in statement.assigns}


def _instructions_of(statements: list[Statement]) -> list[dis.Instruction]:
    return [instruction for statement in statements for instruction in statement.instructions]


def _attributes_set_first(statements: list[Statement]) -> frozenset[tuple[str, str]]:
    """Return each variable and attribute that a turn sets before its first call, branch or reading of an attribute.

    Their earlier values cannot matter, so a change of them is no state that a restart would lose.
    """
    opening = takewhile(lambda each: each.opname.startswith(_MOVES_A_VALUE), _instructions_of(statements))
    stores = ((read_by(load), store) for load, store in pairwise(opening) if store.opname == "STORE_ATTR")
    return frozenset((loaded[-1], store.argval) for loaded, store in stores if loaded)


def _variables_that_matter(statements: list[Statement], loop_end: int, cells: set[str]) -> set[str]:
    """Return the variables on which more than a log depends.

    A variable matters if a statement with an effect reads it. Assigning a variable that matters is an effect in turn,
    so the search is repeated until it finds no more.
    """
    important = set(cells)

    def has_an_effect(statement: Statement) -> bool:
        """Tell whether the statement may bear on the training, by what is known to matter so far."""
        if statement.is_logging:
            return False
        if statement.makes_an_unknown_call:
            return True
        if statement.is_a_condition:
            return any(map(has_an_effect, _statements_under(statement, statements, loop_end)))
        if statement.assigns:
            return not important.isdisjoint(statement.assigns)
        return True

    while True:
        read = {name for statement in filter(has_an_effect, statements) for name in statement.reads}
        if read <= important:
            return important
        important |= read


def _statements_under(condition: Statement, statements: list[Statement], loop_end: int) -> list[Statement]:
    """Return the statements over which a condition decides: its branches, and after a `continue` the rest of a turn.

    A condition bears on the training only if one of these does.
    """
    start, target = condition.end.offset, condition.end.argval
    first_branch = [each for each in _instructions_of(statements) if start < each.offset < target]
    jumps = [condition.end, *(each for each in first_branch if each.opname.startswith("JUMP"))]
    end = max(_end_of_what_is_skipped(jump, loop_end) for jump in jumps)
    return [each for each in statements if start < each.end.offset < end]


def _end_of_what_is_skipped(jump: dis.Instruction, loop_end: int) -> int:
    """Return the offset up to which this jump skips code. A jump backwards skips the rest of the loop."""
    target: int = jump.argval
    if target > jump.offset:
        return target
    return max(loop_end, jump.offset)


def _read_first_in_a_turn(names: set[str], instructions: list[dis.Instruction], head: int) -> set[str]:
    """Return those of the variables that a turn can read before it assigns them. `head` is the index of the `for`."""
    read_first = _read_first(names, instructions, instructions[head + 1].offset)
    # No jump leads to an `except` block, so it is taken to be a further start of a turn.
    for block in _except_blocks(instructions, head):
        read_first |= _read_first(names, block, block[0].offset)
    return read_first


def _except_blocks(instructions: list[dis.Instruction], head: int) -> Iterator[list[dis.Instruction]]:
    """Yield the instructions of each `except` block that follows the loop's head. The exit of a `with` is none."""
    for index in range(head, len(instructions) - 1):
        if instructions[index].opname == "PUSH_EXC_INFO" and instructions[index + 1].opname != "WITH_EXCEPT_START":
            yield list(takewhile(lambda each: each.opname != "RERAISE", instructions[index:]))


def _read_first(names: set[str], instructions: list[dis.Instruction], start: int) -> set[str]:
    """Return those of the variables that some path from the offset `start` reads before it assigns them.

    Only for those does the earlier value matter, which a restart would have lost.
    """
    paths = _Paths(instructions)
    return {name for name in names if paths.may_read_first(name, start)}


class _Paths:
    """The ways that execution can take through some instructions. An inner loop is taken to run at least once."""

    def __init__(self, instructions: list[dis.Instruction]) -> None:
        self._instructions = instructions
        self._index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}

    def may_read_first(self, name: str, start: int) -> bool:
        """Tell whether some path from the offset `start` reads the variable before it assigns it."""
        waiting = [self._index_at[start]]
        seen = set()
        while waiting:
            index = waiting.pop()
            if index in seen or index >= len(self._instructions):
                continue
            seen.add(index)
            if name in assigned_by(self._instructions[index]):
                continue
            if name in read_by(self._instructions[index]):
                return True
            waiting += self._successors(index)
        return False

    def _successors(self, index: int) -> Iterator[int]:
        """Yield the indices of the instructions that can run right after this one. A `for` always enters its body."""
        instruction = self._instructions[index]
        is_a_jump = instruction.opcode in dis.hasjrel and instruction.opname != "FOR_ITER"
        if is_a_jump and instruction.argval in self._index_at:
            yield self._target_of_the_jump(index)
        if not instruction.opname.startswith(_NEVER_FALLS_THROUGH):
            yield index + 1

    def _target_of_the_jump(self, index: int) -> int:
        """Return the index at which a path goes on after this jump.

        A jump back to a `for` leads on to the code after that loop, as the path has been through its body already.
        """
        target = self._index_at[self._instructions[index].argval]
        while self._instructions[target].opname == "EXTENDED_ARG":
            target += 1
        if self._instructions[target].opname == "FOR_ITER" and target < index:
            return self._index_at.get(self._instructions[target].argval, target)
        return target
