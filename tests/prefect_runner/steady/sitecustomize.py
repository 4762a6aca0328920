"""Keeps a Prefect server on SQLite from freezing for minutes.

A statement that fails leaves its cursor to the collector. To free it, the event loop waits for its connection,
which may be waiting for the database's write lock, whose holder waits for the event loop.
"""

import gc
import sys

if {"server", "uvicorn"} & set(sys.orig_argv):
    gc.disable()
