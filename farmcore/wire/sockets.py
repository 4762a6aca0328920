"""What the two ends of a farm's ZeroMQ connections agree on."""

import resource
from contextlib import suppress

import zmq
import zmq.backend

from farmcore.wire.channel import MAX_RECORD
from farmcore.wire.frames import keep_freed_buffers
from farmcore.wire.link import WINDOW_RECORDS

Socket = zmq.Socket[bytes]
NOBLOCK, POLLIN, EVENTS, SNDMORE = int(zmq.NOBLOCK), int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.SNDMORE)
"""As plain integers, since arithmetic on the enums costs more than a send."""
send = zmq.backend.Socket.send
"""Without the wrapper's handling of options that we do not use."""
RESET = b"reset"
"""From the master, in the clear: this connection is spoilt, so make another."""
REFUSED = b"\xff"
"""Fills the header of the master's last record to a worker that it will not have; the body says why."""


def prepare_process(n_files: int) -> int:
    """For the master's or a supervisor's: ask to open so many files. Returns how many of them it may."""
    keep_freed_buffers()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < n_files:
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (n_files if hard < 0 else min(hard, n_files), hard))
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return n_files


def heartbeat_s(lost_after_s: float) -> float:
    """Each side notices a dead connection within three of these."""
    return min(10.0, lost_after_s / 6)


def make_socket(context: zmq.Context[Socket], kind: int, lost_after_s: float) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = MAX_RECORD
    # A peer that keeps to the link's window never fills this queue, which would stall the heartbeats.
    socket.rcvhwm = 2 * WINDOW_RECORDS
    socket.sndhwm = 0
    socket.heartbeat_ivl = max(1, round(1000 * heartbeat_s(lost_after_s)))
    socket.heartbeat_timeout = 2 * socket.heartbeat_ivl
    return socket
