"""Functions for detached runs. The master gets them as shipped source."""

import time
from pathlib import Path

RESULTS = [0, 10, 20, 30, 40, 50]
"""Of `step` on the usual six items."""


def step(item, folder):
    """Note the call. Items from 3 on wait for the file `open`; item 1 fails while `broken` exists."""
    with open(Path(folder, "ledger"), "a") as ledger:
        ledger.write(f"{item}\n")
    if item == 1 and Path(folder, "broken").exists():
        raise RuntimeError("item one is broken")
    while item >= 3 and not Path(folder, "open").exists():
        time.sleep(0.1)
    return item * 10
