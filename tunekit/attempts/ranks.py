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
from typing import Any

from tunekit.attempts.attempt import Attempt
from tunekit.attempts.stacks import Stacks, ThreadStack, read_stacks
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
    r"torch/distributed/|torch/nn/parallel/|torch/autograd/|tunekit/(system/wire|training/session)"
)
_SECONDS_FOR_THE_CAUSE = 1.0

PEER_IS_GONE = re.compile(r"(closed|reset) by (remote )?peer|remote process exited|Broken pipe", re.IGNORECASE)


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return str(placeholder.getsockname()[1])


class RankedAttempt(Attempt):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answers: list[object] = []
        self._asked: Counter[int] = Counter()
        self._answered: Counter[int] = Counter()
        self._returned: set[int] = set()
        self._meeting: dict[int, Meet] = {}
        self._is_ending = self._has_failed = self._rank_0_asks_alone = False
        self._secondary_error: tuple[Raised, Deadline] | None = None

    def poll(self, seconds: float, also: Sequence[Readable] = ()) -> list[Any]:
        messages = [passed for rank, message in self._hear(seconds, also) for passed in self._filter(rank, message)]
        if self._secondary_error and (self._secondary_error[1].passed or not self._running):
            messages += self._fail(self._secondary_error[0])
        self._answer_other_ranks()
        self._end_meeting()
        if not self._running:
            messages.append(Exited(self.folder, 0))
        return messages

    def reply(self, answer: object) -> None:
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
        self._is_ending = True
        super().ask_to_stop()
        self._end_meeting()

    def stacks(self) -> Stacks:
        names = {process: f"rank {rank}" for rank, process in self._ranks.items()}
        stacks = read_stacks(self.processes(), self.folder, self._job.code.directory, names)
        mains = [
            thread for thread in stacks.threads if thread.thread == "MainThread" and thread.process in names.values()
        ]
        waiting = [thread.process for thread in mains if _is_waiting(thread)]
        absent = [f"rank {rank}" for rank in range(self._job.ranks) if f"rank {rank}" not in waiting]
        if not waiting or not absent:
            return stacks
        remark = f"{', '.join(absent)} did not arrive at the collective in which {', '.join(waiting)} waits"
        threads = sorted(stacks.threads, key=lambda thread: thread.process not in absent)
        return replace(stacks, threads=threads, remark=remark)

    def _launches(self, launch: Launch) -> list[Launch]:
        size, port = str(self._job.ranks), free_port()
        # What torchrun sets, so `init_process_group()` needs no arguments.
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {"GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        return [
            replace(launch, env=launch.env | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, rank=rank)
            for rank in range(self._job.ranks)
        ]

    def _filter(self, rank: int, message: Any) -> list[Any]:
        if isinstance(message, Raised):
            raised = replace(message, rank=rank)
            if not PEER_IS_GONE.search(message.summary):
                return self._fail(raised)
            # This error only follows from another rank's end, so wait briefly for that rank's own error.
            self._returned.add(rank)
            if not self._is_ending:
                self._secondary_error = self._secondary_error or (raised, Deadline(_SECONDS_FOR_THE_CAUSE))
            return []
        if isinstance(message, Exited):
            return [] if rank in self._returned or self._is_ending else self._fail(RankDied(rank, message.code))
        if isinstance(message, Returned):
            self._returned.add(rank)
            is_last = len(self._returned) == self._job.ranks and not self._secondary_error
            return [message] if is_last or (rank == 0 and self._is_ending) else []
        if isinstance(message, Meet):
            self._meeting[rank] = message
            return []
        if rank and isinstance(message, _QUESTIONS):
            self._asked[rank] += 1
        elif isinstance(message, _QUESTIONS):
            self._rank_0_asks_alone = isinstance(message, AskToSave) and message.alone
        return [message] if rank == 0 or isinstance(message, _FROM_ANY_RANK) else []

    def _fail(self, cause: object) -> list[Any]:
        first, self._has_failed, self._secondary_error = not self._has_failed, True, None
        self.ask_to_stop()
        return [cause] if first else []

    def _end_meeting(self) -> None:
        """Answer once all ranks that still train have arrived. A checkpoint must not lack a rank that failed."""
        is_complete = self._running - self._returned <= self._meeting.keys() and not self._secondary_error
        if self._is_ending or is_complete:
            answer = self._meeting[0] if 0 in self._meeting and not self._is_ending else Meet(None)
            for rank in self._meeting:
                self._wires[rank].try_send(answer)
            self._meeting.clear()

    def _answer_other_ranks(self) -> None:
        for rank, asked in self._asked.items():
            for answer in self._answers[self._answered[rank] : asked]:
                self._wires[rank].try_send(answer)
                self._answered[rank] += 1
            if self._is_ending and self._answered[rank] < asked and (self._has_failed or 0 not in self._running):
                self._wires[rank].close()  # Rank 0 will never ask this, and a closed wire stops a trial.


def _is_waiting(thread: ThreadStack) -> bool:
    return any(_WAITS_FOR_OTHERS.search(frame.file) for frame in thread.frames[:1])
