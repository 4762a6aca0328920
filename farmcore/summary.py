"""How a run went: every error and warning counted, and a bounded number of them kept."""

from dataclasses import dataclass, field

from farmcore.errors import RemoteTraceback

_MOST_CHARACTERS = 1000


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:_MOST_CHARACTERS]
    except Exception:
        return "(an error that cannot be shown)"


def traceback_of(error: BaseException) -> str:
    return str(error.__cause__) if isinstance(error.__cause__, RemoteTraceback) else ""


@dataclass(slots=True)
class Group:
    """Equal errors or warnings."""

    type: str
    message: str
    index: int
    """The lowest index among their calls."""
    call: str
    """That call's name, or its index."""
    count: int = 0
    traceback: str = ""

    def __str__(self) -> str:
        others = f" and {self.count - 1:,} more" if self.count > 1 else ""
        return f"call {self.call}{others}: {self.type}: {self.message}"


@dataclass
class Summary:
    n_calls: int = 0
    n_errors: int = 0
    n_warnings: int = 0
    n_not_run: int = 0
    max_messages: int = 50
    _errors: dict[tuple[str, str], Group] = field(default_factory=dict, repr=False)
    _warnings: dict[tuple[str, str], Group] = field(default_factory=dict, repr=False)

    @property
    def errors(self) -> list[Group]:
        return sorted(self._errors.values(), key=lambda group: group.index)

    @property
    def warnings(self) -> list[Group]:
        return sorted(self._warnings.values(), key=lambda group: group.index)

    def add_error(self, index: int, name: object, error: BaseException) -> None:
        self.n_errors += 1
        group = self._add(self._errors, (type(error).__name__, message_of(error)), index, name, 1)
        if group and group.index == index:
            group.traceback = traceback_of(error)

    def add_warning(self, index: int, name: object, category: str, message: str, count: int) -> None:
        """One without a category is only counted."""
        self.n_warnings += count
        if category:
            self._add(self._warnings, (category, message), index, name, count)

    def _add(
        self, groups: dict[tuple[str, str], Group], key: tuple[str, str], index: int, name: object, count: int
    ) -> Group | None:
        group = groups.get(key)
        if group is None:
            if len(groups) >= self.max_messages:
                return None
            group = groups[key] = Group(*key, index, repr(name))
        elif index < group.index:
            group.index, group.call = index, repr(name)
        group.count += count
        return group

    def __str__(self) -> str:
        counts = [
            f"{self.n_calls - self.n_errors - self.n_not_run:,} succeeded",
            self.n_errors and f"{self.n_errors:,} failed",
            self.n_not_run and f"{self.n_not_run:,} not run",
            self.n_warnings and f"{self.n_warnings:,} warning{'s' * (self.n_warnings > 1)}",
        ]
        lines = [
            f"{self.n_calls:,} call{'s' * (self.n_calls != 1)}: {', '.join(str(c) for c in counts if c)}"
        ]
        stacks = set()
        for title, groups, total in (
            ("Errors", self.errors, self.n_errors),
            ("Warnings", self.warnings, self.n_warnings),
        ):
            lines += [f"{title}:"] * bool(total)
            for group in groups:
                lines.append(f"  {group}")
                stack = group.traceback.removesuffix(f"{group.type}: {group.message}").rstrip()
                if stack and stack not in stacks:  # once for errors that differ only in their message
                    stacks.add(stack)
                    lines += [f"    {line}" for line in stack.splitlines()]
            if rest := total - sum(group.count for group in groups):
                lines.append(f"  and {rest:,} with other messages")
        return "\n".join(lines)
