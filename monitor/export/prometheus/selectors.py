"""Parses the part of PromQL that the daemon answers: a plain selector, or a sum of numbers for a health check.

Regular expressions are matched by RE2, through Arrow. RE2 has Prometheus's syntax, and takes time in proportion to the
text, so no pattern can hang the daemon.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import promql_parser as promql
import pyarrow as pa
import pyarrow.compute as pc

from monitor.core.errors import UserError

MAX_QUERY_LENGTH = 10_000
MAX_SYNTAX_LENGTH = 500
"""The limit on a query without its strings. The parser is recursive, and slows down with the square of the depth."""
NAME = "__name__"

_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|`[^`]*+`?|#[^\n]*+""")
_TIME_SYNTAX = re.compile(r"[\[@]|\boffset\b", re.IGNORECASE)
"""Finds a range or a shift in time. These are refused before parsing, because a huge one makes the parser panic."""
_ONLY_SELECTORS = (
    'the daemon answers only a plain selector, such as model_monitor_history{model="fraud", metric="auc"}. '
    "It has no functions, operators, ranges, `offset` or `@`"
)


@dataclass(frozen=True)
class Matcher:
    """A condition on one label, such as `version=~"v1|v2"`."""

    label: str
    text: str
    is_regex: bool = False
    is_negated: bool = False

    def keep(self, values: list[str]) -> list[str]:
        """Returns the values that pass. A regular expression must match a whole value."""
        hits = _search(f"^(?s:{self.text})$", values) if self.is_regex else [value == self.text for value in values]
        return list(compress(values, (hit != self.is_negated for hit in hits)))


@dataclass(frozen=True)
class Selector:
    """Chooses the series that pass every matcher. A label that a series lacks has the value ""."""

    matchers: tuple[Matcher, ...] = ()

    @property
    def labels(self) -> set[str]:
        return {matcher.label for matcher in self.matchers}

    def keep(self, label: str, values: Iterable[str]) -> list[str]:
        """Returns the values that a chosen series may have for `label`."""
        kept = list(values)
        for matcher in self.matchers:
            if matcher.label == label:
                kept = matcher.keep(kept)
        return kept


def parse_query(query: str) -> Selector | float:
    """Returns a query's selector, or the number that it comes to. Raises UserError for any other query."""
    if len(query) > MAX_QUERY_LENGTH:
        raise UserError(f"query: it is longer than {MAX_QUERY_LENGTH:,} characters.")
    try:
        syntax, strings = _without_strings(query)
        if len(syntax) > MAX_SYNTAX_LENGTH:
            raise ValueError(f"outside its strings, it is longer than {MAX_SYNTAX_LENGTH} characters")
        if _TIME_SYNTAX.search(syntax):
            raise ValueError(_ONLY_SELECTORS)
        expr = promql.parse(syntax)
    except ValueError as error:
        raise UserError(f"query: {error}.") from None
    if not isinstance(expr, promql.VectorSelector):
        return _number(expr)
    if expr.matchers.or_matchers:
        raise UserError(f"query: {_ONLY_SELECTORS}.")
    name = [Matcher(NAME, expr.name)] if expr.name else []
    return Selector((*name, *(_matcher(matcher, strings) for matcher in expr.matchers.matchers)))


def _without_strings(query: str) -> tuple[str, dict[str, str]]:
    """Replaces each string by its number, and returns the new query and the strings' texts by number.

    The parser takes a backslash in a raw string for an escape, which it is not in Prometheus. It would also compile
    every regular expression while no other thread can run.
    """
    strings: dict[str, str] = {}

    def replace(found: re.Match[str]) -> str:
        token, number = found[0], str(len(strings))
        if token.startswith("#"):
            return ""
        if token.startswith("`") and token[1:].endswith("`"):
            strings[number] = token[1:-1]
        elif isinstance(literal := promql.parse(token), promql.StringLiteral):
            strings[number] = literal.val
        return f'"{number}"'

    return " ".join(_STRING_OR_COMMENT.sub(replace, query).split()), strings


def _number(expr: promql.Expr) -> float:
    """Evaluates a sum of numbers. Grafana tests a data source with `1+1`."""
    if isinstance(expr, promql.NumberLiteral):
        return expr.val
    if isinstance(expr, promql.BinaryExpr) and str(expr.op) == "+":
        return _number(expr.lhs) + _number(expr.rhs)
    raise UserError(f"query: {_ONLY_SELECTORS}.")


def _matcher(parsed: promql.Matcher, strings: dict[str, str]) -> Matcher:
    is_regex = parsed.op in (promql.MatchOp.Re, promql.MatchOp.NotRe)
    is_negated = parsed.op in (promql.MatchOp.NotEqual, promql.MatchOp.NotRe)
    matcher = Matcher(strings.get(parsed.name, parsed.name), strings[parsed.value], is_regex, is_negated)
    if is_regex:
        try:
            # The pattern is tried alone too, because `a)|(b` is valid only inside the brackets that `keep` adds.
            _search(matcher.text, [""])
            matcher.keep([""])
        except pa.ArrowInvalid as error:
            raise UserError(f"query: {matcher.label}: {error}.") from None
    return matcher


def _search(pattern: str, values: list[str]) -> list[bool]:
    hits: list[bool] = pc.match_substring_regex(pa.array(values, pa.string()), pattern).to_pylist()
    return hits
