"""Users' copies of the `conf/` directory of an earlier release."""

from collections.abc import Mapping
from typing import Any

# common.yaml of 0.2.0 and earlier registers this callback, which no longer exists.
_REMOVED_CALLBACK = "halo_rf.commands.launch.BeforeSweep"


def build_migration_overrides(callbacks: Mapping[str, Any]) -> list[str]:
    """Return the Hydra overrides that delete obsolete entries from `hydra.callbacks`."""
    return [
        f"~hydra.callbacks.{name}"
        for name, callback in callbacks.items()
        if callback == {"_target_": _REMOVED_CALLBACK}
    ]
