"""Called by every form in each epoch, so that a test can see which epochs ran, and make one hang."""

import os
import time
from pathlib import Path


def visit(config, epoch, folder=None, last_rank=True):
    if not last_rank:
        return
    if folder is None:
        import tunekit

        folder = tunekit.current_trial().dir
    log = Path(folder, "visits")
    is_first = not log.exists() or str(epoch) not in log.read_text().split()
    with log.open("a") as file:
        file.write(f"{epoch}{os.linesep}")
    if is_first and epoch == config.get("hang_at"):
        time.sleep(600)
