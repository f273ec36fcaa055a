"""Joins the models' rendered series into the body of a scrape, as text or compressed with gzip.

The joining and compressing are left to the first scrape that needs them, off the writer's thread. Later scrapes reuse
the result for as long as the figures stay the same, and add only the few series that change with time.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from monitor.export.prometheus.series import Rendered, by_family

COMPRESSION_LEVEL = 1
_WITH_GZIP_HEADER = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Exposition:
    """The series of several models, which share their families."""

    parts: Sequence[Rendered]

    @cached_property
    def text(self) -> bytes:
        return b"".join(by_family(self.parts))

    def gzipped(self, tail: bytes) -> bytes:
        """Returns one gzip stream of the text and then `tail`. Only `tail` is compressed at each call."""
        head, compressor = self._compressed
        compressor = compressor.copy()
        return b"".join([head, compressor.compress(tail), compressor.flush()])

    @cached_property
    def _compressed(self) -> tuple[bytes, "zlib._Compress"]:
        compressor = zlib.compressobj(COMPRESSION_LEVEL, wbits=_WITH_GZIP_HEADER)
        return b"".join(map(compressor.compress, by_family(self.parts))), compressor


@dataclass(frozen=True)
class Scrape:
    """The models' figures, and after them the text of all other families. `+` appends more text."""

    figures: Exposition = Exposition(())
    tail: bytes = b""

    def __add__(self, text: bytes) -> "Scrape":
        return Scrape(self.figures, self.tail + text)

    def text(self) -> bytes:
        return self.figures.text + self.tail

    def gzipped(self) -> bytes:
        return self.figures.gzipped(self.tail)
