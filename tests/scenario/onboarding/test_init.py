"""`init`, and a replay under the configuration that it prints."""

import gzip
import json
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from monitor.cli.init import init
from monitor.config.load import load
from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.runtime.replay.run import replay
from monitor.simulate.traffic import Traffic
from tests import data
from tests.driver import START

SIZE = 300


@pytest.fixture
def drafted(tmp_path, capsys):
    """Gives the text, its settings and its replay's report. A list is written as JSON lines."""

    def run(*samples):
        paths = [
            tmp_path / f"{name}.jsonl" if isinstance(rows, list) else rows
            for name, rows in zip("ab", samples, strict=False)
        ]
        for path, rows in zip(paths, samples, strict=True):
            if isinstance(rows, list):
                path.write_text("\n".join(map(json.dumps, rows)))
        init(paths[0], paths[1:])
        (tmp_path / "monitor.yml").write_text(text := capsys.readouterr().out)
        settings = load(tmp_path / "monitor.yml")
        # These tests read totals, which do not depend on how often the checks run.
        models = {name: model.model_copy(update={"check_every": 365 * DAY}) for name, model in settings.models.items()}
        report = replay(models, paths[:1], paths[1:], experiments=settings.experiments)
        assert report["events"]["accepted"] == report["events"]["read"], text
        return text, settings, report

    return run


def only(mapping):
    [found] = mapping.values()
    return found


def total(report):
    return only(only(report["models"])["versions"])["total"]


@pytest.mark.parametrize(
    ("name", "task", "features", "metric", "within"),
    [
        ("census_2015", "binary", 16, "auc", (0.87, 0.93)),
        ("bike", "regression", 9, "mae", (20, 110)),
        ("segment", "multiclass", 18, "accuracy", (0.85, 1)),
        ("cookie_cats", None, 0, "retention_7", (0.16, 0.22)),
    ],
)
def test_public_data_needs_no_edit(drafted, tmp_path, name, task, features, metric, within):
    """Their first 3,000 rows, to be quick."""
    with gzip.open(data.path(f"{name}.csv.gz"), "rt") as whole:
        (tmp_path / "rows.csv").write_text("".join(islice(whole, 3001)))
    text, settings, report = drafted(tmp_path / "rows.csv")
    model = only(settings.models)
    assert (model.task, len(model.features), "# CHECK" in text) == (task, features, False)
    assert not {"id", "ts", "label", "prediction", "split", "score_weak"} & model.features.keys()
    for version in only(report["models"])["versions"].values():
        assert within[0] < version["total"]["metrics"][metric]["value"] < within[1]
    assert [each["control"] for each in report["experiments"].values()] == ["gate_30"] * (task is None)


def test_the_simulators_models(drafted):
    events = Traffic(START, 5, seed=0).until(START + 2 * MINUTE)
    _, settings, report = drafted(
        *([e.document for e in events if e.kind == kind] for kind in ("prediction", "outcome"))
    )
    tasks = {name: model.task for name, model in settings.models.items()}
    assert tasks == {
        "fraud": "binary",
        "delivery": "regression",
        "tickets": "multiclass",
        "picks": "ranking",
        "loans": "binary",
    }
    assert [*settings.models["fraud"].segments] == ["device", "country"]
    assert [*settings.models["picks"].values] == ["revenue"]
    assert all(model["versions"]["v1"]["total"]["labelled"] > 100 for model in report["models"].values())


def test_nested_payments_with_chargebacks_only(drafted):
    random = np.random.default_rng(0)
    served = [
        {
            "payment": {
                "ref": f"p-{at}",
                "userId": int(random.integers(99)),
                "amount": random.lognormal(),
                "country": "DE"[at % 2],
            },
            "createdAt": iso(START + at * HOUR),
            "result": {"riskScore": int(random.integers(1000))},
        }
        for at in range(SIZE)
    ]
    known = [
        {"dispute_id": at, "payment_ref": f"p-{at}", "opened": iso(START + at * HOUR + 18 * DAY)}
        for at in range(0, SIZE, 9)
    ]
    text, settings, report = drafted(served, known)
    model = only(settings.models)
    assert (model.task, model.scores, model.labels.wait, model.labels.absent) == (
        "binary",
        (0, 1000),
        30 * DAY,
        "negative",
    )
    assert (model.features, [*model.segments]) == ({"amount": "numeric", "country": "categorical"}, ["country"])
    assert total(report)["labelled"] >= len(known)
    assert text.count("# CHECK") == 4


def test_a_european_sheet_with_words_for_labels(drafted, tmp_path):
    rows = [
        f"{at:04};{1 + at % 28:02}/03/2026 10:00;0,{at % 10}5;{at % 37},5;{'churned' if at % 10 > 6 else 'stayed'}"
        for at in range(SIZE)
    ]
    (tmp_path / "rows.csv").write_text(
        "\n".join(["Export", "Customer ID;Scored at;Probability;Monthly spend;Actual", *rows])
    )
    _, settings, report = drafted(tmp_path / "rows.csv")
    assert (only(settings.models).classes, only(settings.models).features) == (
        ("stayed", "churned"),
        {"Monthly spend": "numeric"},
    )
    assert (total(report)["metrics"]["auc"]["value"], only(report["models"])["clock"][:10]) == (1, "2026-03-28")


def test_debezium_rows_and_names_that_yaml_would_misread(drafted):
    rows = [
        {"id": at, "score": at / SIZE, "label": at > 99, "a: #b\n": at % 3, "null": at % 7 / 2} for at in range(SIZE)
    ]
    _, settings, report = drafted(
        [{"op": "c", "after": row, "source": {"ts_ms": START // 1000 + row["id"]}} for row in rows]
    )
    assert (only(settings.models).predictions.format, [*only(settings.models).features]) == (
        "debezium",
        ["a: #b\n", "null"],
    )
    assert total(report)["metrics"]["auc"]["value"] == 1


def team(random):
    label = random.random(SIZE) < 0.3
    score = (1 / (1 + np.exp(-random.normal(3 * label - 1.5)))).round(4)
    word = random.choice(["billing", "sales", "tech"], SIZE)
    served = np.where(random.random(SIZE) < 0.8, word, "tech")
    minutes, day = random.uniform(10, 60, SIZE), [iso(START + at // 100 * DAY)[:10] for at in range(SIZE)]
    return label, score, word, served, minutes, day


def table(**columns):
    return [
        dict(zip(columns, row, strict=True))
        for row in zip(*(np.asarray(c).tolist() for c in columns.values()), strict=True)
    ]


_random = np.random.default_rng(1)
LABEL, SCORE, WORD, SERVED, MINUTES, DAYS = team(_random)
ROW, COIN, NOISE = np.arange(SIZE), _random.integers(2, size=SIZE), _random.random(SIZE)
SHUFFLED = _random.permutation(SIZE)
TEAMS = {
    "a label in other words, beside a flag and the model's own decision": (
        [table(id=ROW, score=SCORE, mobile=COIN, flagged=SCORE > 0.6, Betrug=np.where(LABEL, "ja", "nein"))],
        "auc",
        ["mobile"],
    ),
    "a probability for each of two classes": ([table(id=ROW, prob_0=1 - SCORE, prob_1=SCORE, label=LABEL)], "auc", []),
    "a decision that is no class": (
        [table(id=ROW, score=SCORE, prediction=np.where(COIN, "allow", "block"), label=LABEL)],
        "auc",
        [],
    ),
    "two tables that each number their rows": (
        [
            table(id=ROW, order_id=ROW + 9000, score=SCORE),
            table(id=ROW, order_id=SHUFFLED + 9000, label=LABEL[SHUFFLED]),
        ],
        "auc",
        [],
    ),
    "customers scored each day": (
        [table(customer_id=ROW % 100, ts=DAYS, score=SCORE), table(customer_id=ROW % 100, ts=DAYS, churned=LABEL)],
        "auc",
        [],
    ),
    "ids and times among the numbers": (
        [
            table(
                id=ROW,
                score=SCORE,
                label=LABEL,
                account_number=SHUFFLED,
                sessionid=SHUFFLED,
                ingested=START // 10**6 + ROW,
                x=NOISE,
            )
        ],
        "auc",
        ["x"],
    ),
    "intents": (
        [table(ticket_id=ROW, intent=SERVED, confidence=NOISE), table(ticket_id=ROW, final=WORD)],
        "accuracy",
        [],
    ),
    "the model's label is called label": (
        [table(id=ROW, label=SERVED, score=NOISE), table(id=ROW, label=WORD)],
        "accuracy",
        [],
    ),
    "minutes": (
        [
            table(order_id=ROW, eta_minutes=MINUTES, rating_score=NOISE),
            table(order_id=ROW, tip=NOISE, took=MINUTES + 9 * NOISE),
        ],
        "r2",
        [],
    ),
}


@pytest.mark.parametrize(("samples", "metric", "features"), TEAMS.values(), ids=TEAMS)
def test_fields_that_could_be_mistaken(drafted, samples, metric, features):
    text, settings, report = drafted(*samples)
    assert [*only(settings.models).features] == features, text
    assert total(report)["labelled"] == SIZE, text
    assert 0.8 < total(report)["metrics"][metric]["value"] < 1, text


def test_no_label_is_invented(drafted):
    text, _, report = drafted(table(id=ROW, score=SCORE, mobile=COIN))
    assert (total(report)["labelled"], "The sample has no labels" in text) == (0, True)


@pytest.mark.parametrize("version", ["model_ver", "release", "model_release"])
def test_weekly_scores_named_p_churn_with_cancellations_by_customer_number(drafted, version):
    scores = [
        {"customer_no": 1000 + at, "run_date": iso(START + 7 * week * DAY)[:10], version: f"v{week // 2}"}
        | {"app_ver": f"a{at % 3}", "release_channel": f"c{at % 2}", "p_churn": (at + week) / 100}
        for week in range(4)
        for at in range(60)
    ]
    cancellations = [{"customer_no": 1000 + at, "cancel_date": iso(START + 23 * DAY)[:10]} for at in range(30, 60)]
    _, settings, report = drafted(scores, cancellations)
    model = only(settings.models)
    assert (model.task, model.labels.absent, [*model.features]) == (
        "binary",
        "negative",
        ["app_ver", "release_channel"],
    )
    assert [*only(report["models"])["versions"]] == ["v0", "v1"]


def test_a_version_that_looks_like_a_date_is_no_timestamp(drafted):
    rows = [
        {"id": at, "paid_at": iso(START + at * DAY // 10), "release": f"2026.08.{1 + at // 50}", "score": at / 100}
        for at in range(100)
    ]
    text, _, report = drafted(rows, [{"id": at, "label": at % 2} for at in range(100)])
    assert [*only(report["models"])["versions"]] == ["2026.08.1", "2026.08.2"], text


def test_a_row_of_totals_and_numbers_with_separators(tmp_path, capsys):
    rows = [f'{at},{SCORE[at]},{int(LABEL[at])},"{1000 + 9000 * NOISE[at]:,.2f}",{NOISE[at]:.3f} kg' for at in ROW]
    lines = ["id,score,label,amount,größe", *rows, f"Total,,{LABEL.sum()},,"]
    (tmp_path / "rows.csv").write_text("\n".join(lines), "utf-8")
    init(tmp_path / "rows.csv")
    text = capsys.readouterr().out
    assert ("task: binary" in text, "classes" in text) == (True, False)
    assert "amount: numeric" in text
    assert "größe is left out: numbers with units" in text


@pytest.mark.parametrize(
    ("shown", "path"),
    [
        (lambda skus: {"skus": skus}, "skus"),
        (
            lambda skus: {"shelf": [{"rank": at, "sku": sku, "score": 0.5} for at, sku in enumerate(skus)]},
            "shelf[*].sku",
        ),
        (lambda skus: {"items": json.dumps([{"rank": at, "sku": sku} for at, sku in enumerate(skus)])}, "items[*].sku"),
    ],
)
def test_a_recommender_whose_clicks_cover_more_time_than_its_lists(drafted, shown, path):
    """The users recur in both samples, and most of the requests do not."""
    random = np.random.default_rng(0)
    lists = [[f"s{each}" for each in random.permutation(90)[:6]] for _ in range(4 * SIZE)]
    common = [
        {"request_id": f"r{at}", "visitor_id": f"u{at % 70}", "ts": iso(START + at * MINUTE)} for at in range(4 * SIZE)
    ]
    served = [common[at] | {"variant": ["new", "control"][at % 2]} | shown(lists[at]) for at in range(SIZE)]
    known = [common[at] | {"sku": lists[at][1], "position": 1, "revenue": 2.5} for at in range(0, 4 * SIZE, 5)]
    _, settings, report = drafted(served, known)
    model, experiment = only(settings.models), only(settings.experiments)
    assert (model.task, model.labels.absent, model.features) == ("ranking", "negative", {})
    found = model.predictions.fields
    assert (found["id"], found["items"], found["unit"]) == (("request_id",), (path,), ("visitor_id",))
    assert {name: value.combine for name, value in model.values.items()} == {"revenue": "sum"}
    assert (experiment.control, [*experiment.metrics]) == ("control", ["ndcg_at_6", "revenue"])
    assert sum(each["total"]["labelled"] for each in only(report["models"])["versions"].values()) >= SIZE / 5


def test_a_spreadsheets_day_numbers_are_no_feature(drafted):
    rows = [
        {"created_at": 46095 + at / 100, "price": 46095.5 + at % 50, "prediction": at / 7, "label": at / 9}
        for at in range(SIZE)
    ]
    text, settings, _ = drafted(rows)
    assert [*only(settings.models).features] == ["price"]
    assert "created_at is left out: it looks like a spreadsheet's day numbers" in text


@pytest.mark.parametrize("first", ["", "n/a"])
def test_a_first_row_without_a_time_does_not_hide_that_the_zone_is_unknown(tmp_path, capsys, first):
    times = [first, *(iso(START + at * MINUTE).removesuffix("Z") for at in range(SIZE))]
    (tmp_path / "a.csv").write_text("ts,prediction\n" + "".join(f"{ts},{at / 7}\n" for at, ts in enumerate(times)))
    init(tmp_path / "a.csv", [])
    assert "zone: UTC  # CHECK" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "classes", "empty"),
    [
        ("a.csv", (0, 1), ""),
        ("a.csv", (0.0, 1.0), ""),
        ("a.csv", (False, True), ""),
        ("a.csv", (0, 1), "NA"),
        ("a.csv", ("fine", "fraud"), "NA"),
        ("a.jsonl", (0, 1), None),
        ("a.parquet", (False, True), None),
    ],
)
def test_labels_that_are_still_empty_and_a_feature_with_gaps(drafted, tmp_path, name, classes, empty):
    positive = (SCORE + NOISE > 1.2).astype(int)
    rows = pd.DataFrame({"id": [f"p{at}" for at in ROW], "score": SCORE.round(2)})
    rows["label"] = pd.Series([empty if at % 10 == 9 else classes[positive[at]] for at in ROW], dtype=object)
    rows["amount"] = pd.Series([empty if at % 5 == 0 else round(at * 7 % 101 / 3, 2) for at in ROW], dtype=object)
    save = {"a.csv": rows.to_csv, "a.jsonl": partial(rows.to_json, orient="records", lines=True)}
    save.get(name, rows.to_parquet)(tmp_path / name, index=False)
    text, settings, report = drafted(tmp_path / name)
    model, known = only(settings.models), rows.index % 10 != 9
    assert (model.task, model.outcomes.label, model.features) == ("binary", None, {"amount": "numeric"}), text
    assert ("# CHECK" in text) == isinstance(classes[0], str)
    assert total(report)["labelled"] == known.sum()
    assert total(report)["metrics"]["auc"]["value"] == pytest.approx(roc_auc_score(positive[known], rows.score[known]))


def test_spaces_around_a_header_are_no_part_of_a_features_name(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("score ,amount \n" + "".join(f"{SCORE[at]},{NOISE[at]}\n" for at in ROW))
    init(tmp_path / "a.csv")
    assert "      amount: numeric" in capsys.readouterr().out


def test_the_draft_for_24_rows_a_day_catches_five_days_of_zeros(tmp_path, capsys):
    random, hours = np.random.default_rng(0), np.arange(33 * 24)
    forecast = 100 + 40 * np.sin(hours / 24 * 2 * np.pi)
    times, demand = [iso(START + hour * HOUR) for hour in hours.tolist()], random.normal(forecast, 10)
    rows = pd.DataFrame({"ts": times, "prediction": np.where(hours < 28 * 24, forecast, 0), "label": demand})
    rows[: 28 * 24].to_csv(tmp_path / "sample.csv", index=False)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    init(tmp_path / "sample.csv")
    (tmp_path / "monitor.yml").write_text(capsys.readouterr().out)
    alerts = replay(load(tmp_path / "monitor.yml").models, [tmp_path / "rows.csv"])["alerts"]
    assert "MetricDrop" in {alert["name"] for alert in alerts}
    assert min(alert["started"] for alert in alerts) > iso(START + 28 * DAY)
