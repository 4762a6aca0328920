"""Fitting a job to what Slurm's partitions can give, since Slurm lets many impossible jobs wait for ever."""

import math
import re
from typing import NamedTuple

from farmcore.errors import SubmitError
from farmcore.resources import Shape
from farmcore.schedulers.commands import clock_seconds

_SIZES = ("cores", "memory_bytes", "gpus", "walltime_s")


class Node(NamedTuple):
    """One kind of node in one partition."""

    partition: str
    is_default: bool
    most: tuple[float, ...]
    """In the order of `_SIZES`; infinite where Slurm sets or tells no limit."""

    def holds(self, shape: Shape) -> bool:
        return all(getattr(shape, name) <= most for name, most in zip(_SIZES, self.most, strict=True))

    def trim(self, shape: Shape) -> Shape:
        cores, memory, gpus, walltime = map(min, (getattr(shape, name) for name in _SIZES), self.most)
        return shape._replace(cores=int(cores), memory_bytes=int(memory), gpus=int(gpus), walltime_s=walltime)


def parse_nodes(sinfo: str) -> list[Node]:
    nodes = []
    for name, star, time, cores, memory, gres in re.findall(
        r"^(\S+?)(\*?)\|(\S+)\|(\d+)\+?\|(\d+)\+?\|(.*)$", sinfo, re.MULTILINE
    ):
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", gres)))
        # A site that does not schedule memory leaves its nodes at the default of 1 MB.
        memory_bytes = int(memory) << 20 if int(memory) > 1 else math.inf
        sizes = (int(cores), memory_bytes, gpus) if int(cores) else (math.inf,) * 3  # nodes made on demand
        most = (*sizes, clock_seconds(time) or math.inf)
        nodes.append(Node(name, bool(star), most))
    return nodes


def fit(shape: Shape, least: Shape, queue: str, nodes: list[Node]) -> tuple[Shape, str]:
    """The shape, trimmed as far down as `least` if need be, and a note if it was. Raises `SubmitError`."""
    if re.search(r"(^|\s)(-q|--qos|--reservation)", " ".join(shape.directives)):  # these can lift time limits
        nodes = [node._replace(most=(*node.most[:3], math.inf)) for node in nodes]
    # Without a named partition, the site may route a job to any of them.
    allowed = [node for node in nodes if not queue or node.partition in queue.split(",")]
    if not allowed:
        return shape, ""
    least = least._replace(gpus=max(least.gpus, min(shape.gpus, 1)))
    able = [node for node in allowed if node.holds(least)]
    if not able:
        raise SubmitError(_refusal(least, queue, allowed, nodes))
    if any(node.holds(shape) for node in able):
        return shape, ""
    node = max([node for node in able if node.is_default] or able, key=lambda node: node.trim(shape)[:4])
    trimmed = node.trim(shape)
    return trimmed, f"No node of partition {node.partition} can give {shape}, so jobs ask for {trimmed}"


def _refusal(least: Shape, queue: str, allowed: list[Node], nodes: list[Node]) -> str:
    need = Shape(*least[:4])
    offers = dict.fromkeys(f"{node.partition}: {_offer(node, need)}" for node in allowed)
    others = dict.fromkeys(node.partition for node in nodes if node.holds(least))
    remedy = f"Set queue to one that can: {', '.join(others)}" if others else "Ask for less"
    where = f"partition {queue}" if queue else "any partition"
    return f"A job needs {need}, more than a node of {where} can give ({'; '.join(offers)}). {remedy}"


def _offer(node: Node, need: Shape) -> str:
    most = node.trim(need)
    return "no GPU" if need.gpus and not most.gpus else str(most)
