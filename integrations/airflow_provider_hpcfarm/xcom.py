"""Whether XCom gives a value back as it was."""

import json
from typing import Any

import msgspec
from airflow.sdk import serde


def too_large(n_bytes: int, most_bytes: int) -> str:
    return f"they take {n_bytes:,} bytes, which is over max_xcom_bytes" if n_bytes > most_bytes else ""


def try_push(ti: Any, value: Any, most_bytes: int) -> str:
    """Push a task's return value and read it back. Returns why it cannot stand, or nothing."""
    try:
        # What is known to fail is kept from the API server, whose errors the client would try again for long.
        encoded = serde.serialize(value)
        text = json.dumps(encoded, allow_nan=False, separators=(",", ":"))
        if why := too_large(len(text), most_bytes):
            return why
        if "\\u0000" in text:
            return "databases refuse the NUL character in them"
        msgspec.msgpack.encode(encoded)  # the channel to Airflow's supervisor
        ti.xcom_push(key="return_value", value=value)
        _compare(value, ti.xcom_pull(task_ids=ti.task_id, map_indexes=ti.map_index))
    except Exception as error:
        return f"XCom cannot hold them as they are ({error!s:.300})"
    return ""


def _compare(sent: Any, received: Any) -> None:
    kind = type(sent)
    if kind is not type(received):
        raise ValueError(f"a {kind.__name__} comes back as a {type(received).__name__}")
    if kind is list or kind is tuple:
        for pair in zip(sent, received, strict=True):
            _compare(*pair)
    elif kind is dict:
        if sent.keys() != received.keys() or set(map(type, sent)) - {str}:
            raise ValueError("keys that are not text come back as text")
        for key, item in sent.items():
            _compare(item, received[key])
    elif not (sent.equals(received) if hasattr(kind, "equals") else sent == received):
        raise ValueError(f"{sent!r} comes back as {received!r}")
