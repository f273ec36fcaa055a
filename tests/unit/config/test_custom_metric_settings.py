"""Loading the settings refuses each expression that could not be counted exactly, and says why."""

import duckdb
import pytest

from monitor.config.load import validated
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.tasks import expressions

MODEL = {
    "task": "binary",
    "features": {"amount": "numeric", "user.age": "numeric", "day": "categorical"},
    "segments": ["country"],
    "values": ["refund"],
}
PETS = {"task": "multiclass", "classes": ["Cat", "dog", 3]}


def model(name="own", others=None, **metric):
    return validated({"models": {"m": MODEL | {"metrics": {name: metric}} | (others or {})}}, "The test").models["m"]


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ("amout > 1", "no column 'amout'; the columns are score, prediction, predicted, label, amount"),
        ("user.age", 'write "user.age" in double quotes'),
        ("country", "gives VARCHAR, and should give a number"),
        ("country > 1", "country is text"),
        ("label = 'fraud'", "label is 0 or 1"),
        ("amount +", "not one SQL expression"),
        ("1; SELECT 2", "not one SQL expression"),
        ("amount FROM other", "not one SQL expression"),
        ("amount) + (1", "not one SQL expression"),
        ("random() < 0.5", "another result for the same row"),
        ("epoch(now())", "another result for the same row"),
        ("epoch(age(day::TIMESTAMP))", "another result for the same row"),
        ("current_date > day::DATE", "no column 'current_date'"),
        ("current_setting('threads') = 1", "current_setting is not allowed"),
        ("(SELECT 1)", "a subquery is not allowed"),
        ("avg(amount)", "avg is an aggregate"),
        ("sum(amount) OVER ()", "a window function is not allowed"),
        ("pg_sleep(1)", "the macro pg_sleep"),
        ("length(repeat(country, 1000))", "any amount of memory"),
        ("no_such(amount)", "no scalar function no_such"),
        ("$1", "parameter is not allowed"),
    ],
)
def test_a_bad_expression_is_refused_with_its_place_and_cause(mean, message):
    with pytest.raises(UserError) as raised:
        model(mean=mean)
    assert "metrics.own.mean" in str(raised.value)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "mean",
    [
        'CASE WHEN "user.age" BETWEEN 18 AND 30 THEN -Amount ELSE refund / 2 END',
        "if(country IN ('BR', 'PT'), least(amount, 500), nullif(amount % 2, 0))",
        "country ILIKE 'b%' OR regexp_matches(upper(trim(country)), 'X') AND country IS DISTINCT FROM 'DE'",
        "round(ln(1 + abs(amount)) ** 2, 1) + sqrt(exp(score)) // 1 + sign(floor(amount)) + length(country[1:2])",
        "dayofweek(day::DATE) IN (0, 6) AND year(TRY_CAST(day AS DATE)) > 2000",
    ],
)
def test_ordinary_sql_is_allowed(mean):
    assert "own" in model(mean=mean, better="lower").watched


@pytest.mark.parametrize(
    ("others", "wrong", "message", "right"),
    [
        ({"classes": [-1, 1]}, "predicted = -1", "predicted is never -1; predicted is 0 or 1", "predicted = 0.0"),
        ({"classes": ["ok", "fraud"]}, "'fraud' = label", "1 stands for the class fraud", "label = true"),
        (PETS, "label NOT IN ('dog', 'cat')", "never 'cat'; the classes are Cat, dog, 3", "label IN ('Cat', '3')"),
        (PETS, "CASE predicted WHEN 1 THEN 5 END", "predicted is never 1", "predicted != label"),
        (PETS | {"classes": [1, 2, 3]}, "label != 0", "the classes are 1, 2, 3", "label IN (1, '2', NULL)"),
        ({}, "country = 'True'", "that value is read as 'true'", "country IN ('true', '007', '')"),
        ({}, "day IS NOT DISTINCT FROM '__missing__'", "with IS NULL", "day IS NULL OR day = 1"),
    ],
)
def test_a_test_for_what_a_column_can_never_be_is_refused(others, wrong, message, right):
    with pytest.raises(UserError, match=message):
        model(others=others, mean=wrong)
    assert model(others=others, mean=right).definitions


def test_the_other_settings_are_checked_with_it():
    with pytest.raises(UserError, match="should be a condition"):
        model(mean="label", where="amount")
    with pytest.raises(UserError, match="name of a built-in metric"):
        model("recall", mean="label")
    with pytest.raises(UserError, match="use one of its `values`"):
        model(others={"task": None}, mean="amount")
    with pytest.raises(UserError, match="'own' cannot be watched"):
        model(others={"checks": {"metrics": ["own"]}}, mean="label")
    with pytest.raises(UserError, match=r"for 80%, write 0\.8"):
        model(others={"alerts": [{"metric": "own", "below": 80}]}, mean="label = 1")
    with pytest.raises(UserError) as raised:
        model(others={"features": ["amount"], "main_metric": "own"}, mean="amount", better="higher")
    assert "own" not in str(raised.value)


def test_the_database_reads_no_file_and_keeps_its_settings(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    for statement in (f"FROM '{tmp_path / 'a.csv'}'", "SET memory_limit = '1GB'"):
        with expressions._database().cursor() as cursor, pytest.raises(duckdb.Error, match=r"disabled|locked"):
            cursor.execute(statement)


def test_a_copy_with_other_metrics_has_its_own_task():
    model = ModelSettings.model_validate({"task": "binary", "metrics": {"flagged": {"mean": "predicted"}}})
    assert [*model.definitions] == ["flagged"]
    assert model.model_copy(update={"metrics": {}}).definitions == {}
