"""The interface between the launcher and a command.

A command is a module of `halo_rf.cli.commands` with `run(values, context) -> CommandResult`, where
`values` is the resolved config as plain data.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halo_rf.types import Progress


@dataclass(frozen=True)
class Context:
    """How a job was launched."""

    directory: Path  # where the command writes; the files move to `out` if it succeeds
    progress: Progress
    overrides: tuple[str, ...]
    sweep_id: str | None = None
    swept_overrides: tuple[str, ...] = ()  # the overrides that differ between the jobs

    @property
    def overridden_keys(self) -> list[str]:
        """The keys that were set on the command line."""
        return [override.partition("=")[0].lstrip("+~") for override in self.overrides]


@dataclass(frozen=True)
class CommandResult:
    """`text` is printed, and `summary` is the job's row in a sweep's table."""

    text: str
    summary: dict[str, Any] = field(default_factory=dict)
    out: Path | None = None
    run_id: str | None = None

    @property
    def message(self) -> str:
        """`text`, followed by the output directory and the run's ID."""
        locations = {"Output": self.out, "Run": self.run_id}
        footer = "\n".join(f"{name}: {value}" for name, value in locations.items() if value)
        return f"{self.text}\n\n{footer}".strip()
