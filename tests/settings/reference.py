"""`python -m tests.settings.reference` rewrites the table that ends docs/settings.md."""

from dataclasses import fields
from pathlib import Path

from farmcore.settings import Settings
from farmcore.units import format_time

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
HEADER = "| setting | default | meaning |\n|---|---|---|\n"


def row(item):
    meaning, _, unset = item.metadata["help"].partition(" Unset: ")
    if item.default is None or item.default == ():
        default = unset.removesuffix(".") or "unset"
    elif isinstance(item.default, float):
        default = format_time(item.default)
    else:
        default = f"`{str(item.default).lower()}`"
    return f"| `{item.name}` | {default} | {meaning} |\n"


def current_page():
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(map(row, fields(Settings)))


if __name__ == "__main__":
    PAGE.write_text(current_page())
