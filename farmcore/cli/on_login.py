"""Questions for the host that submits: this one, or the `via` host, which runs this module to answer."""

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import get_type_hints

import msgspec

from farmcore.errors import FarmError
from farmcore.settings import Settings
from farmcore.ssh import run_module


def ask[T](question: Callable[[Settings], T], settings: Settings) -> T:
    """`question(settings)`, where the master would run. It must return what msgspec can carry."""
    if not settings.via:
        return question(settings)
    name = f"{question.__module__}:{question.__name__}"
    reply = run_module(settings, __name__, name, input=msgspec.msgpack.encode(settings.to_remote()))
    answer: T = msgspec.msgpack.decode(reply, type=get_type_hints(question)["return"])
    return answer


if __name__ == "__main__":
    try:
        there = Settings.from_remote(msgspec.msgpack.decode(sys.stdin.buffer.read()))
        sys.stdout.buffer.write(msgspec.msgpack.encode(resolve_name(sys.argv[1])(there)))
    except (FarmError, ValueError) as error:
        sys.exit(str(error))
