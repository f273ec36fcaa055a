"""A configuration that is past a size limit is refused quickly."""

import json
from pathlib import Path

import pytest

from monitor.config.load import load
from monitor.core.errors import UserError
from tests.scenario.limits.capped import capped_command

DOUBLING = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 50}]}}\n" for n in range(9))
BOMBS = {
    "aliases": (DOUBLING, "line 4: too much for a configuration: with its aliases written out, it has over 200,000"),
    "long aliases": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100_000}]", "it has over 4 MiB"),
    "a loop": ("models: &a {m: *a}", "an alias refers to a node that contains it"),
    "nesting": ("models: " + "[" * 1_000_000, "nested over 32 deep"),
    "errors": (json.dumps({f"key{n}": 0 for n in range(20_000)}), "20,000 errors, and these are the first 100"),
}


@pytest.mark.parametrize(("text", "words"), BOMBS.values(), ids=BOMBS)
def test_a_file_that_would_take_all_memory_is_refused(tmp_path, text, words):
    (tmp_path / "monitor.yml").write_text(text)
    done = capped_command("check", tmp_path / "monitor.yml")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr[-1000:]


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "monitor.yml").open("wb") as file:
        file.truncate(2 << 30)
    done = capped_command("check", tmp_path / "monitor.yml")
    assert (done.returncode, "is over 4 MiB" in done.stderr) == (2, True)


def names(count):
    return [f"n{at}" for at in range(count)]


def of_a_model(**settings):
    return {"models": {"m": {"task": "binary"} | settings}}


COUNTS = {
    "models": (1000, lambda n: {"models": names(n)}),
    "classes": (1000, lambda n: of_a_model(task="multiclass", classes=names(n))),
    "features": (200, lambda n: of_a_model(features=dict.fromkeys(names(n), "numeric"))),
    "segments": (20, lambda n: of_a_model(segments=names(n))),
    "max": (5000, lambda n: of_a_model(segments={"country": {"max": n}})),
    "values": (50, lambda n: of_a_model(values=names(n))),
    "windows": (10, lambda n: of_a_model(windows=[f"{at + 1}h" for at in range(n)])),
    "k": (1000, lambda n: of_a_model(task="ranking", k=n)),
    "alerts": (1000, lambda n: of_a_model(alerts=[{"metric": "auc", "below": 0.5}] * n)),
    "notify": (1000, lambda n: of_a_model() | {"notify": [{"name": x, "webhook": "http://h"} for x in names(n)]}),
    "experiments": (
        1000,
        lambda n: (
            of_a_model() | {"experiments": {x: {"model": "m", "control": "a", "metrics": "auc"} for x in names(n)}}
        ),
    ),
}


@pytest.mark.parametrize("key", COUNTS)
def test_a_count_may_reach_its_limit_and_not_pass_it(tmp_path, key):
    (limit, settings), config = COUNTS[key], tmp_path / "monitor.yml"
    config.write_text(json.dumps(settings(limit)))
    load(config)
    config.write_text(json.dumps(settings(limit + 1)))
    with pytest.raises(UserError, match=rf"1 error:\n.*\b{key}\b.*({limit}|{limit:,})$"):
        load(config)
    manual = (Path(__file__).parents[3] / "docs" / "limits.md").read_text().splitlines()
    assert any(f"`{key}`" in line and f" {limit:,} " in line for line in manual)
