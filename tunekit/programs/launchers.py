"""Help programs that run under `torchrun` or `accelerate launch`: give each a port, and find its real error."""

import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from tunekit.attempts.ranks import PEER_IS_GONE, free_port

_START = "Traceback (most recent call last):"
_LAUNCHERS_OWN = re.compile(
    r"ChildFailedError:|accelerate/commands/launch\.py.*^subprocess\.CalledProcessError", re.DOTALL | re.MULTILINE
)
_SIGNAL = re.compile(r"failed \(exitcode: -(\d+)\) local_rank|died with <Signals\.\w+: (\d+)>")


def with_a_port(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that give its launcher a free port, so that trials can run side by side.

    A port that the command itself names still wins.
    """
    port = free_port()
    for index, (word, following) in enumerate(pairwise(words)):
        if Path(word).name == "accelerate" and following == "launch":
            # accelerate reads no variable, so it gets an option.
            return [*words[: index + 2], f"--main_process_port={port}", *words[index + 2 :]], {}
    return words, {"MASTER_PORT": port, "PET_MASTER_PORT": port}


def last_error(output: str) -> tuple[int, str]:
    """Return the real status of a program that has exited with 1, and the traceback that ended it, if there is one.

    A launcher exits with 1 whatever its ranks died of, and prints a traceback of its own after theirs.
    """
    if launchers_own := _LAUNCHERS_OWN.search(output):
        if killed := _SIGNAL.search(output):
            return -int(killed[1] or killed[2]), ""
        output = output[: launchers_own.start()].rpartition(_START)[0]
    candidates = [text for text in _output_of_each_rank(output) if _START in text] or [output]
    # A rank that only says that its peer is gone is not the cause.
    cause = min(candidates, key=lambda text: bool(PEER_IS_GONE.search(text)))
    if _START not in cause:
        return 1, ""
    return 1, cause[cause.rindex(_START) :]


def _output_of_each_rank(output: str) -> list[str]:
    """Sort out the lines that torch has marked with a rank, as it does those of a traceback.

    Ranks print at the same time, so their tracebacks are mixed up line by line.
    """
    texts: defaultdict[str, str] = defaultdict(str)
    for rank, line in re.findall(r"^(\[rank\d+\]): ?(.*\n?)", output, re.MULTILINE):
        texts[rank] += line
    return list(texts.values())
