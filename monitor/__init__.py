"""Monitors production ML models from their prediction and outcome events."""

from typing import TYPE_CHECKING, Any

from monitor.client.client import Client
from monitor.core.errors import UserError

if TYPE_CHECKING:
    from monitor.runtime.notebook import evaluate

__all__ = ["Client", "UserError", "evaluate"]


def __getattr__(name: str) -> Any:
    """Imports `evaluate` on first use, so that a serving process that wants only the client never loads the engine."""
    if name == "evaluate":
        from monitor.runtime.notebook import evaluate

        return evaluate
    raise AttributeError(f"module 'monitor' has no attribute {name!r}")
