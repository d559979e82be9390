"""Several ranks that make one attempt.

Only rank 0's reports and questions reach the supervisor. The others ask the same questions in the same order,
and get rank 0's answers, so all ranks save and stop at the same position.
"""

import re
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.stack_reading import read_stacks
from tunekit.attempts.stacks import MAIN_THREAD, Stacks, ThreadStack
from tunekit.entry.launch import Exited, Launch
from tunekit.protocol.attempt import (
    STOP_SIGNAL,
    Allow,
    AskToProceed,
    AskToSave,
    Meet,
    Notice,
    ProceedAnswer,
    Raised,
    RankDied,
    Returned,
    Stopping,
)
from tunekit.system import processes
from tunekit.system.clock import Deadline
from tunekit.system.wire import Readable

_QUESTIONS = (AskToSave, AskToProceed)
_FROM_ANY_RANK = (Allow, Notice, Stopping)
_WAITS_FOR_OTHERS = re.compile(
    r"torch/distributed/|torch/nn/parallel/|torch/autograd/|tunekit/(system/wire|training/loops/given_loop)"
)
_SECONDS_FOR_THE_CAUSE = 1.0

PEER_IS_GONE = re.compile(r"(closed|reset) by (remote )?peer|remote process exited|Broken pipe", re.IGNORECASE)


def free_port() -> str:
    """Return a port that is free now, so that the ranks of trials that run side by side do not meet each other."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return str(placeholder.getsockname()[1])


class _FollowOnError(NamedTuple):
    """A rank's error that only says that another rank is gone. It is passed on if no better cause comes in time."""

    raised: Raised
    deadline: Deadline


class RankedAttempt(Attempt):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answers: list[object] = []
        """The answers that rank 0 has had, which the other ranks get in the same order."""
        self._asked: Counter[int] = Counter()
        self._answered: Counter[int] = Counter()
        self._rank_0_asks_alone = False
        self._returned: set[int] = set()
        """The ranks whose training code has ended."""
        self._meeting: dict[int, Meet] = {}
        """The ranks that wait for all others to arrive."""
        self._is_ending = False
        self._has_failed = False
        self._follow_on_error: _FollowOnError | None = None

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        """Wait up to `seconds` for the ranks or for `also`, and return what the ranks have said, as one process.

        So the supervisor needs no case for ranks. The last message is `Exited` once all of them are gone. Ranks that
        wait for rank 0's answer, or for each other, are answered here.
        """
        messages = []
        for rank, message in self._hear(seconds, also):
            messages += self._for_the_supervisor(rank, message)
        if self._follow_on_error and (self._follow_on_error.deadline.passed or not self._running):
            messages += self._fail(self._follow_on_error.raised)
        self._answer_other_ranks()
        self._end_meeting()
        if not self._running:
            messages.append(Exited(self.folder, 0))
        return messages

    def reply(self, answer: object) -> None:
        """Answer rank 0, and give the same answer to each other rank when it asks that question."""
        if not self._rank_0_asks_alone:
            self._answers.append(answer)
        super().reply(answer)
        self._answer_other_ranks()
        if isinstance(answer, ProceedAnswer) and answer.verdict == "abort":
            # A rank that never reports never asks, and would wait in its next collective.
            self._is_ending = True
            silent = [process for rank, process in self._ranks.items() if rank and not self._asked[rank]]
            processes.send(silent, STOP_SIGNAL)

    def ask_to_stop(self) -> None:
        """Raise `StopTrial` in every rank, so that its `finally` blocks run, and release those that wait for others.

        From now on, a rank's exit is expected and is no crash.
        """
        self._is_ending = True
        super().ask_to_stop()
        self._end_meeting()

    def stacks(self) -> Stacks:
        """Return the stacks of all ranks, for the incident or the warning about a hang.

        If some ranks wait for others, say so, and put first those that have not arrived, since they hold up the rest.
        """
        names = {process: f"rank {rank}" for rank, process in self._ranks.items()}
        stacks = read_stacks(self.processes(), self.folder, self._job.code.directory, names)
        of_the_ranks = [thread for thread in stacks.threads if thread.process in names.values()]
        waiting = [thread.process for thread in of_the_ranks if _waits_for_other_ranks(thread)]
        absent = [f"rank {rank}" for rank in range(self._job.ranks) if f"rank {rank}" not in waiting]
        if not waiting or not absent:
            return stacks
        remark = f"{', '.join(absent)} did not arrive at the collective in which {', '.join(waiting)} waits"
        threads = sorted(stacks.threads, key=lambda thread: thread.process not in absent)
        return replace(stacks, threads=threads, remark=remark)

    def _launches(self, launch: Launch) -> list[Launch]:
        """Return a launch for each rank. It has torchrun's variables, so `init_process_group()` needs no arguments."""
        size, port = str(self._job.ranks), free_port()
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {"GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        return [
            replace(launch, env=launch.env | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, rank=rank)
            for rank in range(self._job.ranks)
        ]

    def _for_the_supervisor(self, rank: int, message: Any) -> list[Any]:
        """Return what the supervisor is to hear of one rank's message, which is often nothing.

        It sees the ranks as one process. So it gets rank 0's reports and questions, one failure, and one return.
        """
        if isinstance(message, Raised):
            return self._take_an_error(replace(message, rank=rank), rank)
        if isinstance(message, Exited):
            is_expected = rank in self._returned or self._is_ending
            return [] if is_expected else self._fail(RankDied(rank, message.code))
        if isinstance(message, Returned):
            return self._take_a_return(message, rank)
        if isinstance(message, Meet):
            self._meeting[rank] = message
            return []
        if isinstance(message, _QUESTIONS):
            self._note_a_question(message, rank)
        return [message] if rank == 0 or isinstance(message, _FROM_ANY_RANK) else []

    def _take_an_error(self, raised: Raised, rank: int) -> list[Any]:
        """Fail the attempt with a rank's error, unless it only says that another rank is gone, and so is no cause."""
        if not PEER_IS_GONE.search(raised.summary):
            return self._fail(raised)
        # This error only follows from another rank's end, so wait briefly for that rank's own error.
        self._returned.add(rank)
        if not self._is_ending and not self._follow_on_error:
            self._follow_on_error = _FollowOnError(raised, Deadline(_SECONDS_FOR_THE_CAUSE))
        return []

    def _take_a_return(self, returned: Returned, rank: int) -> list[Any]:
        """Pass a return on once all ranks have returned. When they were told to stop, rank 0's is enough."""
        self._returned.add(rank)
        have_all_returned = len(self._returned) == self._job.ranks and not self._follow_on_error
        return [returned] if have_all_returned or (rank == 0 and self._is_ending) else []

    def _note_a_question(self, question: AskToSave | AskToProceed, rank: int) -> None:
        """Keep count of the ranks' questions, so that each rank gets rank 0's answer to the same one.

        A question that only rank 0 asks must not leave an answer for the others, or they would fall out of step.
        """
        if rank == 0:
            self._rank_0_asks_alone = isinstance(question, AskToSave) and question.alone
        else:
            self._asked[rank] += 1

    def _fail(self, cause: object) -> list[Any]:
        """Stop all ranks. Only the first failure is returned for the supervisor, as later ones follow from it."""
        is_the_first = not self._has_failed
        self._has_failed = True
        self._follow_on_error = None
        self.ask_to_stop()
        return [cause] if is_the_first else []

    def _end_meeting(self) -> None:
        """Answer once all ranks that still train have arrived. A checkpoint must not lack a rank that failed."""
        still_training = self._running - self._returned
        have_all_arrived = still_training <= self._meeting.keys() and not self._follow_on_error
        if self._is_ending:
            answer = Meet(None)
        elif have_all_arrived:
            answer = self._meeting.get(0, Meet(None))
        else:
            return
        for rank in self._meeting:
            self._wires[rank].try_send(answer)
        self._meeting.clear()

    def _answer_other_ranks(self) -> None:
        """Send each rank the answers that rank 0 has had to the questions that it has asked so far."""
        no_more_answers_come = self._is_ending and (self._has_failed or 0 not in self._running)
        for rank, asked in self._asked.items():
            for answer in self._answers[self._answered[rank] : asked]:
                self._wires[rank].try_send(answer)
                self._answered[rank] += 1
            if no_more_answers_come and self._answered[rank] < asked:
                self._wires[rank].close()  # A closed wire stops a trial.


def _waits_for_other_ranks(thread: ThreadStack) -> bool:
    """Tell whether this is a main thread whose innermost frame is in a collective, or waits for the supervisor."""
    if thread.thread != MAIN_THREAD or not thread.frames:
        return False
    return bool(_WAITS_FOR_OTHERS.search(thread.frames[0].file))
