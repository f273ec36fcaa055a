"""A host and a port."""

from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        """With no host, the address is on loopback."""
        host, _, port = str(text).rpartition(":")
        if "@" in host:
            raise ValueError("an address has no user or password; write host:port, such as 127.0.0.1:8077")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not an address; write host:port, such as 127.0.0.1:8077")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 8077)
