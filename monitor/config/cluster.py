"""The settings that several daemons share their work under."""

from typing import Annotated

from pydantic import Field, field_validator

from monitor.config.base import Duration, HostAndPort, Section
from monitor.times import MINUTE, SECOND

MOST_SHARDS = 1024


class ClusterSettings(Section):
    shards: int = Field(16, ge=1, le=MOST_SHARDS)
    """The parts that the ids are divided into, and so the most workers that can join events. Fixed at the first
    start."""
    topic: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The topic between the workers, with a partition for each shard. By default `kafka.group`, then `-shards`."""
    advertise: HostAndPort | None = None
    """The `host:port` at which the other workers reach this one. By default `listen`, or the host's address if that is
    `0.0.0.0` or `::`."""
    session_timeout: Duration = 30 * SECOND
    """How long a worker may be silent before the others take its work. From `6s` to `15m`."""

    @field_validator("session_timeout")
    @classmethod
    def _as_brokers_allow(cls, timeout: int) -> int:
        if not 6 * SECOND <= timeout <= 15 * MINUTE:
            raise ValueError("should be from 6s to 15m, which is what a broker allows by default")
        return timeout
