"""Group bytecode instructions into statements, and tell which variables each one reads and assigns.

A statement is judged only by the names in it. So `logger.info(...)` is taken to be logging whatever `logger` is.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

ENDS_A_PATH = ("RETURN_", "RAISE_", "RERAISE")
_CONDITIONS = ("POP_JUMP", "JUMP_IF", "FOR_ITER")
_ENDS_A_STATEMENT = ("STORE_", "POP_TOP", "YIELD_VALUE", "BEFORE_WITH", *ENDS_A_PATH, *_CONDITIONS)

_LOGGING = {"print", "info", "debug", "warning", "log", "log_metric", "log_metrics", "add_scalar", "add_scalars"}
_LOGGING |= {"add_histogram", "add_image", "add_text", "set_postfix", "set_description"}
_NEVER_LOGGING = {"report", "backward", "add_", "sub_", "mul_", "copy_", "update", "append"}
"""A statement with one of these has an effect, even if it names `log`, which is also the logarithm."""
_CLOCKS = {"time", "perf_counter", "monotonic"}
_COLLECTING = {"append", "extend"}
_HARMLESS = {"max", "min", "len", "sum", "float", "int", "round", "abs", "dict", "item", "mean", "size"}
_HARMLESS |= _COLLECTING | _CLOCKS
"""A call of one of these changes nothing, apart from what its statement is taken to assign."""


@dataclass
class Statement:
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
    def is_a_condition(self) -> bool:
        """Whether it decides what runs next, as the head of an `if`, a `while` or a `for` does."""
        return self.end.opname.startswith(_CONDITIONS)

    @property
    def discards_its_value(self) -> bool:
        """Whether it is a bare expression, such as a call whose result is not assigned."""
        return self.end.opname == "POP_TOP"

    @property
    def makes_an_unknown_call(self) -> bool:
        """Whether it makes more calls than it names harmless functions. Such a call may change anything."""
        calls = sum(each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") for each in self.instructions)
        return calls > sum(name in _HARMLESS for name in self.names)

    @property
    def is_logging(self) -> bool:
        """Whether it only prints or logs, and so is taken to have no effect on the training."""
        names = set(self.names)
        calls_a_logger = not names.isdisjoint(_LOGGING) or names >= {"tqdm", "write"}
        return self.discards_its_value and calls_a_logger and names.isdisjoint(_NEVER_LOGGING)

    @property
    def reads_a_clock(self) -> bool:
        """Whether it uses nothing but a clock, as `began = time.time()` does.

        No two runs repeat such a value, so a restart loses nothing with it.
        """
        return bool(self.names) and _CLOCKS.issuperset(self.names) and _CLOCKS.issuperset(self.reads)

    @property
    def assigns(self) -> set[str]:
        """The variables that it assigns. `history.append(loss)` counts as an assignment to `history`.

        So a list that is only collected and logged does not count as state of the training.
        """
        if self.discards_its_value and not _COLLECTING.isdisjoint(self.names):
            read_in_order = [name for each in self.instructions for name in read_by(each)]
            return set(read_in_order[:1])
        if not assigned_by(self.end):
            return set()
        return {name for each in self.instructions for name in assigned_by(each)}


def statements_of(instructions: list[dis.Instruction]) -> Iterator[Statement]:
    """Cut the instructions into statements. An unpacking such as `a, b = pair` stays one statement."""
    statement = Statement()
    for instruction, following in pairwise([*instructions, instructions[-1]]):
        statement.instructions.append(instruction)
        statement.reads.update(read_by(instruction))
        is_unpacking = assigned_by(instruction) and assigned_by(following)
        if instruction.opname.startswith(_ENDS_A_STATEMENT) and not is_unpacking:
            yield statement
            statement = Statement(reads=_reads_passed_on(statement, following))


def _reads_passed_on(statement: Statement, following: dis.Instruction) -> set[str]:
    """Return the variables that this statement has read on behalf of the next, which begins with `following`."""
    # A condition may be a part of an expression, as in `a if best > 0 else b`.
    if statement.is_a_condition and line_number(following) == line_number(statement.end):
        return set(statement.reads)
    # From Python 3.13, the instruction that ends one statement can load the first variable of the next.
    return set(read_by(statement.end))


def line_number(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def read_by(instruction: dis.Instruction) -> list[str]:
    """Return the variables whose values this instruction loads."""
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        _, loaded = instruction.argval
        return [loaded]
    if instruction.opname == "LOAD_FAST_AND_CLEAR":  # It only sets a variable aside during a comprehension.
        return []
    if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")):
        return _variables(instruction)
    return []


def assigned_by(instruction: dis.Instruction) -> list[str]:
    """Return the variables in which this instruction stores a value."""
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        stored, _ = instruction.argval
        return [stored]
    if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")):
        return _variables(instruction)
    return []


def _variables(instruction: dis.Instruction) -> list[str]:
    """Return the variables that a load or a store names. From Python 3.13, one instruction can name two."""
    if isinstance(instruction.argval, tuple):
        return list(instruction.argval)
    return [instruction.argval]
