"""A script that resumes from a file of its own and prints its metrics, or with --api uses tunekit."""

import argparse
import time
from pathlib import Path

from visits import visit

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--epochs", type=int)
parser.add_argument("--hang_at", type=int)
parser.add_argument("--api", action="store_true")
options = parser.parse_args()

if options.api:
    from plain import loop

    import tunekit

    loop(vars(options), tunekit.current_trial())
else:
    saved = options.out / "epoch"
    for epoch in range(int(saved.read_text()) + 1 if saved.exists() else 1, options.epochs + 1):
        visit(vars(options), epoch, options.out)
        saved.write_text(str(epoch))
        print(f"Epoch {epoch}/{options.epochs} | loss: {1 / epoch:.3e}, speed=3it/s")
        time.sleep(0.5)
