"""`tunekit worker`."""

import signal
from pathlib import Path

from tunekit.basics.errors import refusal
from tunekit.basics.units import count, parse_duration
from tunekit.runner.worker import Worker
from tunekit.store.view import named_folder
from tunekit.system import gpus, machine


def run_worker(path: Path, cpus: int | None, cards: int | None, wait: str) -> int:
    """Returns the exit status."""
    if cards is not None and cards > gpus.count():
        raise refusal(f"--gpus is {cards}, but this machine offers {count(gpus.count(), 'GPU')}", "ask for fewer")
    if cards is not None and gpus.count():
        gpus.make_visible(*gpus.device_names()[:cards])
    worker = Worker(
        named_folder(path), cpus or machine.cpus(), parse_duration(wait), lambda text: print(text, flush=True)
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: worker.signals.append(received))
    worker.run()
    return 128 + worker.signals[0] if worker.signals else 0
