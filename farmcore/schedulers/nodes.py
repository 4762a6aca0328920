"""Fitting a job to what a site's nodes can give, since schedulers let many impossible jobs wait for ever."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from farmcore.errors import SubmitError
from farmcore.resources import Shape

_SIZES = ("cores", "memory_bytes", "gpus", "walltime_s")


class Node(NamedTuple):
    """One kind of node in one queue. A size is infinite where the scheduler sets or tells no limit."""

    cores: float = math.inf
    memory_bytes: float = math.inf
    gpus: float = math.inf
    walltime_s: float = math.inf
    queue: str = ""
    """Empty where the scheduler does not tell which queues have the node."""
    is_default: bool = False

    def holds(self, shape: Shape) -> bool:
        return all(getattr(shape, name) <= getattr(self, name) for name in _SIZES)

    def trim(self, shape: Shape) -> Shape:
        cores, memory, gpus, walltime = (min(getattr(shape, name), getattr(self, name)) for name in _SIZES)
        return shape._replace(cores=int(cores), memory_bytes=int(memory), gpus=int(gpus), walltime_s=walltime)


def fit(shape: Shape, least: Shape, nodes: Sequence[Node], default_queue: str = "") -> tuple[Shape, str]:
    """The shape, trimmed as far down as `least` if need be, and a note if it was. Raises `SubmitError`."""
    queue = shape.queue or default_queue
    # Without a named queue, the site may route a job to any of them.
    allowed = [node for node in nodes if not queue or node.queue in ("", *queue.split(","))]
    if not allowed:
        return shape, ""
    least = least._replace(gpus=max(least.gpus, min(shape.gpus, 1)))
    able = [node for node in allowed if node.holds(least)]
    if not able:
        raise SubmitError(_refusal(Shape(*least[:4], gpu_model=shape.gpu_model), allowed, nodes))
    if any(node.holds(shape) for node in able):
        return shape, ""
    node = max([node for node in able if node.is_default] or able, key=lambda node: node.trim(shape)[:4])
    if shape.memory_bytes > node.memory_bytes:  # many sites count free memory, which is never all of it
        node = node._replace(memory_bytes=max(least.memory_bytes, 0.9 * node.memory_bytes))
    trimmed = node.trim(shape)
    where = f" of queue {node.queue}" if node.queue else ""
    return trimmed, f"No node{where} can give {shape}, so jobs ask for {trimmed}"


def _refusal(need: Shape, allowed: Sequence[Node], nodes: Sequence[Node]) -> str:
    offers = dict.fromkeys(_offer(node, need) for node in sorted(allowed, reverse=True))
    others = dict.fromkeys(node.queue for node in nodes if node.holds(need))
    remedy = f"Set queue to one that can: {', '.join(others)}" if others else "Ask for less"
    return (
        f"A job needs {need}, more than a node can give ({'; '.join(list(offers)[:10])}). {remedy}. "
        "If larger nodes are only down, or are made on demand, set check_nodes to false"
    )


def _offer(node: Node, need: Shape) -> str:
    most = node.trim(need)
    text = f"no {'such ' * bool(need.gpu_model)}GPU" if need.gpus and not most.gpus else str(most)
    return f"{node.queue}: {text}" if node.queue else text
