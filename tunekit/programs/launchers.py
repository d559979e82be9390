"""Programs under `torchrun` or `accelerate launch`: a port of their own, and their error behind the launcher's."""

import re
from pathlib import Path

from tunekit.attempts.ranks import PEER_IS_GONE, free_port

_START = "Traceback (most recent call last):"
_LAUNCHERS_OWN = re.compile(
    r"ChildFailedError:|accelerate/commands/launch\.py.*^subprocess\.CalledProcessError", re.DOTALL | re.MULTILINE
)
_SIGNAL = re.compile(r"failed \(exitcode: -(\d+)\) local_rank|died with <Signals\.\w+: (\d+)>")


def with_a_port(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and its variables. A port that the command itself names still wins."""
    port = free_port()
    for index, word in enumerate(words):
        if (Path(word).name, *words[index + 1 : index + 2]) == ("accelerate", "launch"):  # It reads no variable.
            return [*words[: index + 2], f"--main_process_port={port}", *words[index + 2 :]], {}
    return words, {"MASTER_PORT": port, "PET_MASTER_PORT": port}


def last_error(output: str) -> tuple[int, str]:
    """For an exit with status 1: the program's own status, and the traceback that ended it, if any."""
    if launchers := _LAUNCHERS_OWN.search(output):
        if killed := _SIGNAL.search(output):
            return -int(killed[1] or killed[2]), ""
        output = output[: launchers.start()].rpartition(_START)[0]
    ranks: dict[str, str] = {}  # Their lines are mixed, but torch marks those of a traceback.
    for rank, line in re.findall(r"^(\[rank\d+\]): ?(.*\n?)", output, re.MULTILINE):
        ranks[rank] = ranks.get(rank, "") + line
    texts = [text for text in ranks.values() if _START in text] or [output]
    _, start, rest = min(texts, key=lambda text: bool(PEER_IS_GONE.search(text))).rpartition(_START)
    return 1, start and start + rest
