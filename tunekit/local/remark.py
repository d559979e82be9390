"""One line of what `tunekit check` says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Remark:
    topic: str
    text: str
    verdict: Literal["", "ok", "warning", "failed"] = ""
