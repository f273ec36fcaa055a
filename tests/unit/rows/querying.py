"""Asks a driver's committed rows what the routes would ask."""

from contextlib import contextmanager

from monitor.report.slices import SliceQuery, measure_slice
from monitor.rows.export import export_rows
from monitor.rows.reader import CommittedRows
from monitor.rows.scan import Deadline, RowQuery, RowSource
from tests.driver import MODEL

QUIET = {"bucket": "1h", "windows": ["1d"], "check_every": "1000d"}


@contextmanager
def source_of(driver):
    view = driver.engine.models[MODEL].view()
    with CommittedRows(driver.database, MODEL, view.settings).snapshot() as shards:
        yield view, RowSource(shards, view.settings, view.mature_until, Deadline())


def sliced(driver, *where, start=None, end=None, version=None, **options):
    with source_of(driver) as (view, source):
        return measure_slice(view, source, SliceQuery(RowQuery(start, end, version, where), **options))


def summary(driver, *where, **options):
    (group,) = sliced(driver, *where, **options)["groups"]
    return group["summary"]


def exported(driver, *where, **options):
    with source_of(driver) as (_, source):
        return export_rows(MODEL, source, RowQuery(where=where), **options)
