"""A script that evaluates before it trains, and resumes from a file of its own."""

import argparse
import time
from pathlib import Path

from visits import visit

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--steps", type=int)
parser.add_argument("--hang_at", type=int)
options = parser.parse_args()

saved = options.out / "step"
print("step 0: loss=0.001")
for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, options.steps + 1):
    visit(vars(options), step, options.out)
    time.sleep(0.05)
    if step % 4 == 0:
        saved.write_text(str(step))
        print(f"step {step}: loss={1 / step}")
