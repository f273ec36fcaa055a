"""Times the decoder on one topic that more and more models share, and with odd messages among the usual ones."""

import argparse
from time import process_time

import numpy as np

from benchmarks import workload
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder

FLEET_SIZES = (2, 20, 200)
FAULTS = [
    (b'"score": ', b'"score": NaN, "was": '),
    (b'"ts": "', b'"ts": "about '),
    (b'"x0": ', b'"x0": "many", "was": '),
    (b'"country"', b"country"),
]
"""Each odd message has one of these replacements."""
ODD_EVERY = 1000


def fleet(size: int, by_filter: bool) -> Decoder:
    """Returns a decoder for models that are told apart by the field `model`, or by a `where` on the field `team`."""
    names = [f"m{number}" for number in range(size)]
    sources = {name: {"where": {"team": name}} if by_filter else {} for name in names}
    return Decoder(
        {name: ModelSettings.model_validate(workload.MODEL | {"predictions": sources[name]}) for name in names}
    )


def measure(count: int, rounds: int) -> None:
    """Decodes a batch of `count` predictions in each case, in turns, and prints the lowest time of each."""
    numbers = np.arange(count)
    times = workload.START + numbers
    usual = workload.predictions(numbers, times)
    odd = usual.copy()
    for at in range(0, count, ODD_EVERY):
        odd[at] = odd[at].replace(*FAULTS[at // ODD_EVERY % len(FAULTS)])
    cases = {"1 model": (fleet(1, False), usual), f"1 model, 1 in {ODD_EVERY:,} odd": (fleet(1, False), odd)}
    for field in ("model", "team"):
        for size in FLEET_SIZES:
            named = [b'{"%s": "m%d", %s' % (field.encode(), at % size, text[1:]) for at, text in enumerate(usual)]
            cases[f"{size} models, by {'name' if field == 'model' else 'where'}"] = fleet(size, field == "team"), named
    seconds = dict.fromkeys(cases, np.inf)
    for _ in range(rounds):
        for name, (decoder, payloads) in cases.items():
            began = process_time()
            batch = decoder.decode(Records("prediction", payloads, numbers, str, times))
            seconds[name] = min(seconds[name], process_time() - began)
            assert (batch.count, batch.skipped) == (count, 0)
            assert len(batch.rejects) <= count / ODD_EVERY
    print(f"Batches of {count:,} predictions")
    for name, spent in seconds.items():
        print(f"{name:26}{spent / count * 1e6:6.2f} µs a message{spent / seconds['1 model']:6.2f} times the first")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=100_000, help="messages decoded at once")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    measure(options.batch, options.rounds)
