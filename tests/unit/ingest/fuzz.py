"""Fuzzes the decoding of events with Atheris, which is guided by coverage.

Run `pip install atheris`, then `python -m tests.unit.ingest.fuzz TARGET -max_total_time=300`.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["monitor.ingest", "monitor.config.source", "tests.unit.ingest"]):
    from tests.unit.ingest import fuzzing


class Source:
    def __init__(self, data):
        self._data = atheris.FuzzedDataProvider(data)

    def below(self, count):
        return self._data.ConsumeIntInRange(0, count - 1)

    def text(self):
        return self._data.ConsumeUnicodeNoSurrogates(self.below(40))


def decoding(data):
    fuzzing.check_decoding(fuzzing.case(Source(data)))


def counting(data):
    with tempfile.TemporaryDirectory() as folder:
        fuzzing.check_counting(fuzzing.case(Source(data)), Path(folder))


def paths(data):
    fuzzing.check_path(data.decode(errors="replace"))


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    target = {each.__name__: each for each in (decoding, counting, paths)}[sys.argv.pop(1)]
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=300"], target)
    atheris.Fuzz()
