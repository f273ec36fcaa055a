"""The settings that several daemons share their work under."""

from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from monitor.config.address import Address
from monitor.config.base import Section, duration
from monitor.times import MINUTE, SECOND

MOST_SHARDS = 1024


class ClusterSettings(Section):
    shards: int = Field(16, ge=1, le=MOST_SHARDS)
    topic: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    advertise: Annotated[Address, BeforeValidator(Address.parse)] | None = None
    session_timeout: Annotated[int, BeforeValidator(duration)] = 30 * SECOND

    @field_validator("session_timeout")
    @classmethod
    def _as_brokers_allow(cls, timeout: int) -> int:
        if not 6 * SECOND <= timeout <= 15 * MINUTE:
            raise ValueError("should be from 6s to 15m, which is what a broker allows by default")
        return timeout
