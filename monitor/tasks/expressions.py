"""Checks and evaluates the SQL expressions of custom metrics. DuckDB does both, and is imported on first use.

A correction subtracts what a row once added, so an expression must give the same result for the same row at any time
and in any batch. `column_names` refuses whatever could break that, by DuckDB's own parse tree and catalogue.

The database has no access to files, the network, extensions or Python's variables, and its settings are locked.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from monitor.core.arrays import Bools, Floats

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MEMORY_LIMIT = "256MB"

Tree = dict[str, Any]
"""One node of DuckDB's parse tree, with its descendants."""

_ALLOWED_NODES = frozenset(
    {"BETWEEN", "CASE", "CAST", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT", "FUNCTION", "OPERATOR", "TYPE"}
)
_NODE_NAMES = {"SUBQUERY": "a subquery", "WINDOW": "a window function", "STAR": "* or COLUMNS", "LAMBDA": "a lambda"}
_EQUALITIES = {
    f"COMPARE_{each}" for each in ("EQUAL", "NOTEQUAL", "IN", "NOT_IN", "DISTINCT_FROM", "NOT_DISTINCT_FROM")
}
_ALLOWED_BY_NAME = frozenset(
    {
        *("+", "-", "&", "|", "~", "<<", ">>", "xor", "||", "concat", "if", "nullif", "fdiv", "list_value"),
        *("lower", "upper", "trim", "ltrim", "rtrim", "left", "right", "substr", "substring", "strip_accents"),
        *("split_part", "regexp_extract", "dayname", "monthname"),
    }
)
"""The macros, and the functions that can return a text or a list, which are allowed. None of them multiplies its input.

DuckDB's memory limit does not cover the values within a batch, so `repeat(text, 1e9)` has to be refused beforehand.
"""
_FIXED_SIZE = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*|DATE|TIME.*|INTERVAL")
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")


class Constant(NamedTuple):
    """A text or a number, as it is written in an expression."""

    text: str
    is_quoted: bool


class Result(NamedTuple):
    """An expression's result for each row. `value` is NaN where it is NULL and where it failed."""

    value: Floats
    is_null: Bools


@cache
def _database() -> "DuckDBPyConnection":
    """Returns the process's database. Each use takes a cursor of its own, so any thread may call this."""
    import duckdb

    off = "enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"
    database = duckdb.connect(
        config={
            **dict.fromkeys((*off, "allow_community_extensions", "python_enable_replacements"), False),
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": "",
            "threads": 1,
        }
    )
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; SET lock_configuration = true")
    return database


def parse(expression: str) -> Tree:
    """Returns the parse tree, which spaces and comments do not change. Raises ValueError for bad syntax."""
    tree: Tree = json.loads(_serialized(expression), object_hook=_without_places)
    if tree["error"]:
        raise ValueError(f"this is not a SQL expression: {tree['error_message']}")
    node: Tree = tree["statements"][0]["node"]["select_list"][0]
    return node


@lru_cache(maxsize=1024)
def _serialized(expression: str) -> str:
    import duckdb

    try:
        duckdb.SQLExpression(expression)
    except duckdb.Error as error:
        raise ValueError(f"this is not one SQL expression: {_first_line(error)}") from None
    with _database().cursor() as cursor:
        query = "SELECT json_serialize_sql(?, skip_empty := true, skip_null := true)"
        return str(cursor.execute(query, [f"SELECT {_enclosed(expression)}"]).fetchall()[0][0])


def _without_places(node: Tree) -> Tree:
    return {key: value for key, value in node.items() if not key.startswith("query_location")}


def column_names(expression: str) -> list[tuple[str, ...]]:
    """Returns the names that an expression reads, each split at its dots. Raises ValueError if it is not allowed."""
    names = []
    for node in _nodes(parse(expression)):
        if (kind := node["class"]) not in _ALLOWED_NODES:
            what = _NODE_NAMES.get(kind, kind.lower().replace("_", " "))
            raise ValueError(f"{what} is not allowed; an expression computes one value from the columns of one row")
        if kind == "FUNCTION":
            _check_function(".".join(node["qualified_name"]["path"]).lower().removeprefix("main."))
        elif kind == "COLUMN_REF":
            names.append(tuple(node["column_names"]))
    return names


def compared_constants(expression: str) -> Iterator[tuple[str, Constant]]:
    """Yields each column's name with each text or number that it is tested for, as by `=`, `!=` or `IN`."""
    for node in _nodes(parse(expression)):
        if node["type"] in _EQUALITIES:
            first, *others = node.get("children") or (node["left"], node["right"])
            for column, constant in (pair for other in others for pair in ((first, other), (other, first))):
                if column["class"] == "COLUMN_REF" and constant["class"] == "CONSTANT":
                    name, literal = ".".join(column["column_names"]), constant["literal"]
                    if literal["kind"] in ("STRING", "INTEGER", "NUMERIC"):
                        yield name, Constant(literal.get("text", ""), is_quoted=literal["kind"] == "STRING")


def _nodes(tree: Any) -> Iterator[Tree]:
    if isinstance(tree, dict):
        if "class" in tree:
            yield tree
        tree = [*tree.values()]
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child)


@cache
def _catalogue() -> dict[str, tuple[list[str], list[str | None], list[str | None]]]:
    """Returns the kinds, the stabilities and the return types of each function's overloads.

    An overload that takes a time zone counts as unstable only for that setting, which is locked here.
    """
    query = """SELECT lower(function_name), list(function_type), list(stability), list(return_type)
               FROM duckdb_functions() WHERE function_type IN ('scalar', 'macro', 'aggregate')
               AND NOT regexp_matches(parameter_types::VARCHAR, 'TIME ZONE|TIMESTAMPTZ') GROUP BY 1"""
    with _database().cursor() as cursor:
        return {name: tuple(lists) for name, *lists in cursor.execute(query).fetchall()}


def _check_function(name: str) -> None:
    if name in _ALLOWED_BY_NAME:
        return
    if name not in _catalogue():
        raise ValueError(f"DuckDB has no scalar function {name}")
    kinds, stabilities, types = _catalogue()[name]
    if "aggregate" in kinds:
        raise ValueError(f"{name} is an aggregate; write the value of one row, and the monitor takes the mean")
    if "macro" in kinds:
        raise ValueError(f"the macro {name} is not allowed")
    if set(stabilities) != {"CONSISTENT"} or name == "age":  # The catalogue misses that `age` reads today's date.
        raise ValueError(f"{name} is not allowed, since it can give another result for the same row")
    if name not in ("greatest", "least") and not all(_FIXED_SIZE.fullmatch(each or "") for each in types):
        raise ValueError(f"{name} is not allowed, since its result can take any amount of memory")


def requires(expression: str, condition: str) -> bool:
    """Says whether an expression is `condition`, or joins it to others with AND."""
    tree = parse(expression)
    return parse(condition) in (tree["children"] if tree["type"] == "CONJUNCTION_AND" else [tree])


def table_of(columns: Mapping[str, pa.Array], size: int) -> pa.Table:
    """Returns a table to evaluate on. A constant expression reads no column, but a table needs one to have rows."""
    return pa.table(dict(columns) or {"unused": pa.nulls(size, pa.bool_())})


def result_type(expression: str, schema: pa.Schema) -> Literal["boolean", "number"]:
    """Raises ValueError if the expression does not fit the columns' types, or gives anything else."""
    import duckdb

    # A constant of the wrong type, as in `label = 'fraud'`, shows only once there is a row.
    row = table_of({field.name: pa.nulls(1, field.type) for field in schema}, size=1)
    try:
        with _database().cursor() as cursor:
            relation = cursor.from_arrow(row).project(_enclosed(expression))
            name = str(relation.types[0])
            relation.project("CAST(#1 AS VARCHAR)").fetchall()
    except duckdb.Error as error:
        raise ValueError(_first_line(error)) from None
    if name != "BOOLEAN" and not _NUMBER.fullmatch(name):
        raise ValueError(f"this gives {name}, and should give a number, or true or false")
    return "boolean" if name == "BOOLEAN" else "number"


def evaluate(expressions: Sequence[str], table: pa.Table) -> list[Result]:
    """Evaluates checked expressions on every row. True is 1. A row on which one fails does not affect the others."""
    import duckdb

    # TRY gives NULL for an error, and so the second column tells an error from a result that is NULL.
    pairs = (f"TRY(CAST({each} AS DOUBLE)), TRY({each} IS NULL)" for each in map(_enclosed, expressions))
    try:
        with _database().cursor() as cursor:
            found = cursor.from_arrow(table).project(", ".join(pairs)).to_arrow_table().columns
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotImplementedException):
        # TRY lets a few errors through. Halving the rows finds those that cause one.
        if len(table) < 2:
            return [Result(np.full(len(table), np.nan), np.zeros(len(table), bool)) for _ in expressions]
        halves = (evaluate(expressions, half) for half in (table[: len(table) // 2], table[len(table) // 2 :]))
        return [Result(*map(np.concatenate, zip(*both, strict=True))) for both in zip(*halves, strict=True)]
    return [
        Result(value.to_numpy(), is_null.fill_null(False).to_numpy())
        for value, is_null in zip(found[::2], found[1::2], strict=True)
    ]


def _enclosed(expression: str) -> str:
    """Puts an expression in parentheses. The line break ends any comment."""
    return f"({expression}\n)"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].split(" Error: ", 1)[-1].rstrip(".")
