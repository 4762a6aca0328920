"""Carries a transaction across processes.

On the worker, the task's transaction ends under a stand-in for the one that was open at the submit. It then
travels back and becomes a child of the real one, which commits it or rolls it back, in the flow's process.
"""

import inspect
from collections.abc import Callable
from typing import Any

from prefect.transactions import BaseTransaction, Transaction
from prefect.utilities.asyncutils import run_coro_as_sync

from prefect_hpcfarm import internals
from prefect_hpcfarm.packing import Sealed, pack
from prefect_hpcfarm.scope import without_cache


def describe(parent: BaseTransaction) -> Sealed:
    if not internals.AVAILABLE:
        raise RuntimeError(
            "With this version of Prefect, HPCTaskRunner cannot submit a task inside a transaction. "
            "Call the task instead of submitting it, or upgrade hpcfarm."
        )
    options = {
        "commit_mode": parent.commit_mode,
        "isolation_level": parent.isolation_level,
        "store": parent.store and without_cache(parent.store),
    }
    return pack((options, internals.stored_values(parent)), "What the open transaction holds").seal()


def enter_stand_in(description: Sealed) -> Transaction:
    options, values = description.open()
    stand_in = Transaction(**options).__enter__()
    for name, value in values.items():
        stand_in.set(name, value)
    return stand_in


def detach(stand_in: Transaction) -> Sealed:
    def strip(transaction: Any) -> None:
        hooks = transaction.on_rollback_hooks
        transaction.on_rollback_hooks = [internals.run_of_rollback_hook(hook) or hook for hook in hooks]
        transaction.store = transaction.store and without_cache(transaction.store)
        if not (transaction.is_staged() and transaction.key and transaction.write_on_commit):
            internals.forget_staged_value(transaction)

    _each(stand_in.children, strip)
    return pack(stand_in.children, "What the task's transaction holds").seal()


def attach(parent: Any, children: Sealed, on_rollback: Callable[[str], None]) -> None:
    """Do as Prefect does when a child transaction ends. `on_rollback` gets the ids of undone task runs."""

    def restore(transaction: Any) -> None:
        hooks = transaction.on_rollback_hooks
        transaction.on_rollback_hooks = [_quiet(on_rollback, h) if isinstance(h, str) else h for h in hooks]

    for child in children.open():
        _each([child], restore)
        parent.add_child(child)
        if child.is_rolled_back() and inspect.iscoroutine(rollback := parent.rollback()):
            run_coro_as_sync(rollback)


def _quiet(on_rollback: Callable[[str], None], run: str) -> Callable[[object], None]:
    def hook(_: object) -> None:
        on_rollback(run)

    hook.log_on_run = False  # type: ignore[attr-defined]
    return hook


def _each(transactions: list[Any], visit: Callable[[Any], None]) -> None:
    for transaction in transactions:
        visit(transaction)
        _each(transaction.children, visit)
