"""Which members of a group have started and finished, as the node's Snakemake notes it in a shared file."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Progress(NamedTuple):
    finished: list[Any]
    spared: list[Any]
    """Members that must run again, but are not known to have spoilt their outputs."""


def note_start(journal: str, members: list[Any]) -> None:
    _append(journal, {_key(member): None for member in members})


def note_finish(journal: str, members: list[Any]) -> None:
    _append(journal, {_key(member): [_size(file) for file in member.output] for member in members})


def take(journal: str) -> str:
    """The text, which leaves the disk."""
    text = ""
    with suppress(OSError):
        text = Path(journal).read_text()
        os.remove(journal)
    return text


def progress(text: str, members: list[Any], is_whole: bool) -> Progress:
    """The text `is_whole` if the job's Snakemake ended by itself. If not, outputs too may be cut short."""
    try:
        notes = {key: sizes for line in text.split("\n")[:-1] for key, sizes in json.loads(line).items()}
    except ValueError:
        notes = {}
    finished = [member for member in members if notes.get(_key(member)) is not None]
    unstarted = [member for member in members if _key(member) not in notes]
    # If all have finished, the failure came afterwards, and may concern any of them.
    if len(finished) < len(members) and (is_whole or all(_is_intact(j, notes[_key(j)]) for j in finished)):
        return Progress(finished, unstarted)
    return Progress([], finished + unstarted)


def _is_intact(member: Any, sizes: list[int | None]) -> bool:
    """Whether we see the outputs as the node left them, but for temporary files that it has removed."""
    return len(sizes) == len(member.output) and all(
        _size(file) == size or (file.flags.get("temp") and not file.is_storage and not os.path.lexists(file))
        for file, size in zip(member.output, sizes, strict=True)
    )


def _key(member: Any) -> str:
    return repr((member.rule.name, sorted((name, str(text)) for name, text in member.wildcards_dict.items())))


def _size(file: str) -> int | None:
    with suppress(OSError):
        if os.path.isdir(file):
            return sum(os.lstat(f"{top}/{name}").st_size for top, _, names in os.walk(file) for name in names)
        return os.lstat(file).st_size
    return None


def _append(journal: str, notes: dict[str, Any]) -> None:
    with open(journal, "a") as file:
        file.write(json.dumps(notes) + "\n")
