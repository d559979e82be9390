"""Read from a function's bytecode which of its variables its loop may carry from one turn to the next.

A variable is *carried* if a turn can read it before assigning it, and if more than a log depends on it. Whatever is in
doubt counts as carried, and then makes the trial start over. The one guess on the other side is that a statement
such as `print(...)` or `logger.info(...)` has no effect on the training.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import NamedTuple

_LOGGING = {"print", "info", "debug", "warning", "log", "log_metric", "log_metrics", "add_scalar", "add_scalars"}
_LOGGING |= {"add_histogram", "add_image", "add_text", "set_postfix", "set_description"}
_NEVER_LOGGING = {"report", "backward", "add_", "sub_", "mul_", "copy_", "update", "append"}
"""A statement with one of these has an effect, even if it names `log`, which is also the logarithm."""
_CLOCKS = {"time", "perf_counter", "monotonic"}
_COLLECTING = {"append", "extend"}
_WITHOUT_EFFECT = {"max", "min", "len", "sum", "float", "int", "round", "abs", "dict", "item", "mean", "size"}
_WITHOUT_EFFECT |= _COLLECTING | _CLOCKS
_ENDS_A_PATH = ("RETURN_", "RAISE_", "RERAISE")
_MOVES_A_VALUE = ("STORE_", "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT", "BINARY_OP", "UNPACK_", "NOP")
_CONDITIONS = ("POP_JUMP", "JUMP_IF", "FOR_ITER")
_ENDS_A_STATEMENT = ("STORE_", "POP_TOP", "YIELD_VALUE", "BEFORE_WITH", *_ENDS_A_PATH, *_CONDITIONS)


class LoopVariables(NamedTuple):
    carried: frozenset[str]
    needed_afterwards: frozenset[str]
    """Each turn assigns these, and the code after the loop reads them. So a restart must run at least one turn."""
    attributes_set_first: frozenset[str]
    """Each turn sets these before it can read them, as in `self.epoch = epoch`."""


@dataclass
class _Statement:
    """A simple statement, or the condition of a compound one."""

    instructions: list[dis.Instruction] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)

    @property
    def end(self) -> dis.Instruction:
        return self.instructions[-1]

    @property
    def names(self) -> list[str]:
        """The functions, modules and attributes that it names."""
        kinds = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
        return [each.argval for each in self.instructions if each.opname in kinds]

    @property
    def calls_something_else(self) -> bool:
        calls = sum(each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") for each in self.instructions)
        return calls > sum(name in _WITHOUT_EFFECT for name in self.names)

    @property
    def is_logging(self) -> bool:
        names = set(self.names)
        calls_a_logger = not names.isdisjoint(_LOGGING) or names >= {"tqdm", "write"}
        return self.end.opname == "POP_TOP" and calls_a_logger and names.isdisjoint(_NEVER_LOGGING)

    @property
    def reads_a_clock(self) -> bool:
        """As in `began = time.time()`, which no two runs would repeat anyway."""
        return bool(self.names) and _CLOCKS.issuperset(self.names) and _CLOCKS.issuperset(self.reads)

    @property
    def assigns(self) -> set[str]:
        """`history.append(loss)` counts as an assignment to `history`."""
        if self.end.opname == "POP_TOP" and not _COLLECTING.isdisjoint(self.names):
            return set(next(filter(None, map(_read_by, self.instructions)), [])[:1])
        return {name for each in self.instructions for name in _assigned_by(each)} if _assigned_by(self.end) else set()


@cache
def loop_variables(code: CodeType, offset: int) -> LoopVariables | None:
    """Return those of the `for` statement that takes its next item at this offset, or `None` if there is none."""
    instructions = list(dis.get_instructions(code))
    head = next(index for index in reversed(range(len(instructions))) if instructions[index].offset <= offset)
    if instructions[head].opname != "FOR_ITER":
        return None
    end = instructions[head].argval
    statements = list(_statements(instructions[head + 1 :]))
    # Inner functions can read and assign a cell variable at any time.
    cells = {*code.co_cellvars, *code.co_freevars}
    important = _that_matter(statements, end, cells)
    clocks = {name for each in statements if each.reads_a_clock for name in each.assigns}
    read_first = {name for name in important if _is_read_first(name, instructions, instructions[head + 1].offset)}
    # No jump leads to an `except` block, so it is taken to be a further start of a turn.
    for block in _except_blocks(instructions, head):
        read_first |= {name for name in important if _is_read_first(name, block, block[0].offset)}
    assigned = {name for each in statements if each.end.offset < end for name in each.assigns}
    needed = {name for name in assigned & important if _is_read_first(name, instructions, end)}
    return LoopVariables(frozenset((read_first | cells) - clocks), frozenset(needed), _attributes_set_first(statements))


def _attributes_set_first(statements: list[_Statement]) -> frozenset[str]:
    """Return those that the turn sets before its first call, branch or reading of an attribute."""
    instructions = (each for statement in statements for each in statement.instructions)
    opening = takewhile(lambda each: each.opname.startswith(_MOVES_A_VALUE), instructions)
    return frozenset(each.argval for each in opening if each.opname == "STORE_ATTR")


def _except_blocks(instructions: list[dis.Instruction], head: int) -> Iterator[list[dis.Instruction]]:
    """Return those that follow the loop's head, each up to the end of its handler."""
    for index in range(head, len(instructions) - 1):
        if instructions[index].opname == "PUSH_EXC_INFO" and instructions[index + 1].opname != "WITH_EXCEPT_START":
            yield list(takewhile(lambda each: each.opname != "RERAISE", instructions[index:]))


def _statements(instructions: list[dis.Instruction]) -> Iterator[_Statement]:
    statement = _Statement()
    for instruction, following in pairwise([*instructions, instructions[-1]]):
        statement.instructions.append(instruction)
        statement.reads.update(_read_by(instruction))
        is_unpacking = _assigned_by(instruction) and _assigned_by(following)
        if instruction.opname.startswith(_ENDS_A_STATEMENT) and not is_unpacking:
            yield statement
            # A condition may be a part of an expression, as in `a if best > 0 else b`.
            is_an_expression = instruction.opname.startswith(_CONDITIONS) and _line(following) == _line(instruction)
            statement = _Statement(reads=set(statement.reads if is_an_expression else _read_by(instruction)))


def _line(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _that_matter(statements: list[_Statement], loop_end: int, cells: set[str]) -> set[str]:
    """Return the variables on which anything depends but logs, and other variables that do not matter."""
    important = set(cells)

    def has_an_effect(statement: _Statement) -> bool:
        if statement.is_logging:
            return False
        if statement.calls_something_else:
            return True
        if statement.end.opname.startswith(_CONDITIONS):
            last = _last_offset_under(statement, statements, loop_end)
            return any(has_an_effect(each) for each in statements if statement.end.offset < each.end.offset <= last)
        return not statement.assigns or not important.isdisjoint(statement.assigns)

    while new := {name for each in statements if has_an_effect(each) for name in each.reads} - important:
        important |= new
    return important


def _last_offset_under(condition: _Statement, statements: list[_Statement], loop_end: int) -> int:
    """A condition decides over its branches, and after a `continue` over the rest of the loop."""
    offset, target = condition.end.offset, condition.end.argval
    inside = (each for statement in statements for each in statement.instructions if offset < each.offset < target)
    jumps = [condition.end, *(each for each in inside if each.opname.startswith("JUMP"))]
    return max(each.argval if each.argval > each.offset else max(loop_end, each.offset) for each in jumps) - 1


def _is_read_first(name: str, instructions: list[dis.Instruction], start: int) -> bool:
    """Tell whether some path from `start` reads the variable before it assigns it. An inner loop runs at least once."""
    index_at = {instruction.offset: index for index, instruction in enumerate(instructions)}
    waiting, seen = [index_at[start]], set()
    while waiting:
        if (index := waiting.pop()) in seen or index >= len(instructions):
            continue
        seen.add(index)
        instruction = instructions[index]
        if name in _assigned_by(instruction):
            continue
        if name in _read_by(instruction):
            return True
        if instruction.opcode in dis.hasjrel and instruction.opname != "FOR_ITER" and instruction.argval in index_at:
            target = _past_prefixes(instructions, index_at[instruction.argval])
            comes_round = instructions[target].opname == "FOR_ITER" and target < index
            waiting.append(index_at.get(instructions[target].argval, target) if comes_round else target)
        if not instruction.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", *_ENDS_A_PATH)):
            waiting.append(index + 1)
    return False


def _past_prefixes(instructions: list[dis.Instruction], index: int) -> int:
    while instructions[index].opname == "EXTENDED_ARG":
        index += 1
    return index


def _read_by(instruction: dis.Instruction) -> list[str]:
    """From Python 3.13, one instruction can name two variables."""
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return [instruction.argval[1]]
    is_a_load = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL"))
    return _variables(instruction) if is_a_load and instruction.opname != "LOAD_FAST_AND_CLEAR" else []


def _assigned_by(instruction: dis.Instruction) -> list[str]:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return [instruction.argval[0]]
    is_a_store = instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"))
    return _variables(instruction) if is_a_store else []


def _variables(instruction: dis.Instruction) -> list[str]:
    return list(instruction.argval) if isinstance(instruction.argval, tuple) else [instruction.argval]
