"""Days of KServe's calls against the same traffic as plain events, and with some of the requests lost."""

import json
from itertools import count, islice

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, iso
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.ingest.kserve.adapter import REQUEST
from monitor.ingest.kserve.pairing import Pairing
from tests.driver import START, Driver, alike, column
from tests.running import command
from tests.unit.ingest.kserve_logger import RECORDED, headers, record, recorded, structured, tensor

PLAIN = {
    "task": "binary",
    "features": {"amount": "numeric", "device": "categorical"},
    **{"bucket": "1h", "windows": ["1h", "6h"], "baseline": "2d"},
}
KSERVE = PLAIN | {"predictions": {"format": "kserve"}}
CALLS, ROWS = 50, 20


def hour_of_traffic(draw, hour, lost=0.0, amount_scale=1):
    """Return an hour's calls, their rows as plain events, and their labels. A share of the calls lacks its request."""
    calls, plain, labels = [], [], []
    for number in range(CALLS):
        own = {"id": f"{hour}-{number}", "time": iso(START + hour * HOUR)}
        amounts, scores = (amount_scale * draw.lognormal(3, 1, ROWS)).tolist(), draw.beta(1, 3, ROWS).tolist()
        devices, is_lost = draw.choice(["ios", "web"], ROWS).tolist(), draw.random() < lost
        request = {"inputs": [tensor("amount", [ROWS, 1], amounts), tensor("device", [ROWS], devices, "BYTES")]}
        response = {"model_version": "4", "outputs": [tensor("p", [ROWS, 2], [[1 - p, p] for p in scores])]}
        joined = {} if is_lost else {REQUEST: structured("request", request, **own)}
        calls.append(structured("response", response, **own) | joined)
        for row, (amount, device, score) in enumerate(zip(amounts, devices, scores, strict=True)):
            event = {"id": f"{own['id']}:{row}", "ts": own["time"], "version": "4", "score": score}
            plain.append(event if is_lost else event | {"amount": amount, "device": device})
            labels.append({"id": event["id"], "label": int(draw.random() < score)})
    return calls, plain, labels


def test_calls_and_their_repeats_give_the_report_of_plain_events(tmp_path):
    draw = np.random.default_rng(0)
    with Driver(tmp_path / "kserve", KSERVE) as logged, Driver(tmp_path / "plain", PLAIN) as direct:
        for hour in range(3):
            calls, plain, labels = hour_of_traffic(draw, hour, lost=0.1)
            statuses = logged.feed(calls + calls[:2], labels, at=START + hour * HOUR)
            assert statuses == direct.feed(plain + plain[: 2 * ROWS], labels, at=START + hour * HOUR)
            assert statuses["duplicate"] == 2 * ROWS
        assert logged.model() == alike(direct.model())


def test_a_few_lost_requests_raise_no_alert_and_hide_no_fault(tmp_path):
    draw, clock = np.random.default_rng(0), count()

    def alerts_after(hours, **change):
        for hour in islice(clock, hours):
            driver.feed(hour_of_traffic(draw, hour, **change)[0], at=START + hour * HOUR, commit=False)
        return {(alert["name"], alert["feature"]) for alert in driver.report()["alerts"]}

    with Driver(tmp_path, KSERVE | {"checks": {"disable": "NoOutcomes"}}) as driver:
        assert alerts_after(54) == set()
        assert alerts_after(12, lost=0.02) == set()
        assert alerts_after(3, lost=0.02, amount_scale=1000) == {("FeatureBroken", "amount")}
        assert ("FeatureBroken", "device") in alerts_after(3, lost=1)


def test_a_buckets_folder_of_real_replies_is_replayed(tmp_path):
    names = [name for name in RECORDED if name.startswith("GET") or name.endswith(("score", "proba", "columns"))]
    folder = tmp_path / "logs/shop/m/predictor"
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        request, response, content_type = recorded(name)
        own = {"content_type": content_type, "id": f"call-{number}"}
        halves = {"request": record("request", request, **own), "response": record("response", response, **own)}
        # The logger writes one record as an object, and several as an array.
        for half, content in (halves if number % 2 else {"request": [*halves.values()]}).items():
            (folder / f"call-{number}-{half}.json").write_text(json.dumps(content))
    source = {"format": "kserve", "columns": ["amount", "age"], "fields": {"id": "$envelope.id"}}
    model = {"task": "binary", "segments": ["age"], "predictions": source}
    (tmp_path / "monitor.yml").write_text(json.dumps({"models": {"m": model}}))
    done = command("replay", "monitor.yml", "logs", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report, calls = json.loads(done.stdout), sum(not name.startswith("GET") for name in names)
    assert (report["events"]["accepted"], report["events"]["rejected"]) == (3 * calls, 0)
    assert (report["models"]["m"]["halves"]["paired"], report["events"]["read"]) == (calls, 2 * len(names) + 2 * calls)


def test_halves_with_binary_tensors_pair_on_kafka():
    models = {"m": ModelSettings.model_validate(KSERVE)}
    pairing, given = Pairing(models, Decoder(models)), [headers(half, prefix="ce_") for half in ("request", "response")]
    records = Records(
        "prediction",
        recorded("binary columns")[:2],
        np.arange(2),
        str,
        topic="t",
        envelope=lambda at: (None, given[at]),
    )
    _, halves = pairing.split(records)
    (piece,) = pairing.pieces(pairing.pair(halves).calls)
    assert column(piece.decode(), "feature_0") == [12.5, 80, 50]
