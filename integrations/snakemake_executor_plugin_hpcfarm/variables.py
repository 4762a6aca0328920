"""The environment variables of a job: the node's own, with the workflow's changes laid over them."""

import os
from collections.abc import Mapping
from typing import NamedTuple

type Variables = dict[str, str | None]
"""Changes to an environment; None unsets."""

# Snakemake imports plug-ins before it reads a Snakefile, so what differs from this is the workflow's doing.
_AT_START = dict(os.environ)


class Changes(NamedTuple):
    values: Variables
    extended: dict[str, str]
    """The earlier values of lists, such as PATH, to which the workflow has only added."""

    @classmethod
    def since_start(cls, declared: Mapping[str, str]) -> Changes:
        now = dict(os.environ)
        changed = dict(now.items() - _AT_START.items())
        extended = {n: old for n in changed if (old := _AT_START.get(n)) and _holds(changed[n], old)}
        return cls({**dict.fromkeys(_AT_START.keys() - now.keys()), **changed, **declared}, extended)

    def for_this_node(self) -> Variables:
        """Additions go to the node's own list, which the job's `setup` may have changed too."""
        values = dict(self.values)
        for name, old in self.extended.items():
            if (own := os.environ.get(name)) and (new := values[name]):
                values[name] = (
                    own if _holds(own, new) else f":{new}:".replace(f":{old}:", f":{own}:", 1)[1:-1]
                )
        return values


def _holds(whole: str, part: str) -> bool:
    return f":{part}:" in f":{whole}:"
