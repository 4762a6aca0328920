"""What a call needs and what a job has: as users type it (`Resources`), and in numbers (`Shape`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from farmcore.units import format_size, format_time, parse_size, parse_time


class Shape(NamedTuple):
    """Resources in numbers. Zero and "" mean unset: no directive, no limit or no need."""

    cores: int = 0
    memory_bytes: int = 0
    gpus: int = 0
    walltime_s: float = 0
    queue: str = ""
    account: str = ""
    directives: tuple[str, ...] = ()
    gpu_model: str = ""
    profile: str = ""
    host: str = ""

    @property
    def site(self) -> tuple[object, ...]:
        """Calls that differ in this never share a job."""
        return self.queue, self.account, self.directives, self.profile

    def cut_to(self, needs: Sequence[Shape]) -> Shape:
        """This job, with no more of each size than the most that one of these calls needs."""
        sizes = ("cores", "memory_bytes", "gpus", "walltime_s")
        return self._replace(**{name: max(getattr(each, name) for each in needs) for name in sizes})

    def __str__(self) -> str:
        parts = [
            self.cores and f"{self.cores} core{'s' * (self.cores > 1)}",
            self.memory_bytes and format_size(self.memory_bytes),
            self.gpus
            and " ".join(filter(None, [str(self.gpus), self.gpu_model, "GPU" + "s" * (self.gpus > 1)])),
            self.walltime_s and format_time(self.walltime_s),
            self.queue and f"queue {self.queue}",
            self.profile and f"profile {self.profile}",
            self.host and f"host {self.host}",
        ]
        return ", ".join(str(part) for part in parts if part) or "the scheduler's defaults"


def check_count(value: object, name: str, least: int = 1) -> int:
    """A whole number of at least `least`, from an integer or its text."""
    if not (hasattr(value, "__index__") or isinstance(value, str)) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} must be a whole number")
    if not str(value).strip().isdecimal() or int(str(value)) < least:
        raise ValueError(f"{name}={value!r} must be a whole number of at least {least}")
    return int(str(value))


def check_word(value: object, name: str) -> str:
    """A name that goes into a directive, where it must not be able to start a second one."""
    if not isinstance(value, str):
        raise TypeError(f"{name}={value!r} must be text")
    if not value or value[0] == "-" or not all(c.isalnum() or c in "_.,:@/+-" for c in value):
        raise ValueError(f"{name}={value!r} must be a plain name: letters, digits and _ . , : @ / + -")
    return str(value)


def check_lines(value: object, name: str) -> tuple[str, ...]:
    """Lines of the user's own script, from one text or a list of texts."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name}={value!r} must be text or a list of lines")
    return tuple(line.removesuffix("\r") for text in texts for line in text.split("\n"))


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What one call needs. What is unset comes from the farm's ordinary job; `cores` is then one."""

    cores: int | None = None
    memory: str | None = None
    gpus: int | None = None
    gpu_model: str | None = None
    walltime: str | timedelta | None = None
    queue: str | None = None
    account: str | None = None
    directives: str | Sequence[str] = ()
    profile: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "directives", check_lines(self.directives, "directives"))
        self.shape()

    def shape(self) -> Shape:
        def word(name: str) -> str:
            value = getattr(self, name)
            return "" if value is None else check_word(value, name)

        if self.gpu_model and self.gpus == 0:
            raise ValueError(f"gpu_model={self.gpu_model!r} needs gpus of at least 1")
        return Shape(
            cores=0 if self.cores is None else check_count(self.cores, "cores"),
            memory_bytes=0 if self.memory is None else parse_size(self.memory),
            gpus=int(bool(self.gpu_model)) if self.gpus is None else check_count(self.gpus, "gpus", 0),
            walltime_s=0 if self.walltime is None else parse_time(self.walltime),
            queue=word("queue"),
            account=word("account"),
            directives=tuple(line.strip() for line in self.directives if line.strip()),
            gpu_model=word("gpu_model"),
            profile=word("profile"),
        )
