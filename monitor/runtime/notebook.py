"""Evaluating a table in memory."""

import html
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.export.page.contents import replay_contents
from monitor.export.page.render import standalone_page
from monitor.ingest.batch import Reject
from monitor.report.schema import Report
from monitor.runtime.replay.run import Watcher, replay

FRAME_HEIGHT = 900


class Evaluation(dict[str, Any]):
    """The report, which a notebook shows as its page. `html` is that page, as a file that needs nothing else."""

    html = ""

    def _repr_html_(self) -> str:
        style = f"width: 100%; height: {FRAME_HEIGHT}px; border: 0"
        page = html.escape(self.html)
        return f'<iframe title="model-monitor" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def evaluate(
    predictions: Any,
    outcomes: Any = None,
    *,
    name: str = "model",
    experiments: dict[str, dict[str, Any]] | None = None,
    **settings: Any,
) -> Evaluation:
    """Replays a pandas, Polars or Arrow table with an event in each row, and returns the report.

    The other keywords are a model's settings, as in the configuration: `task="binary", segments=["country"]`. Raises
    UserError if they are wrong, or no row can be read. Rows that are rejected are counted, and warned of.
    """
    tests = {key: {"model": name} | each for key, each in (experiments or {}).items()}
    whole = validated({"models": {name: settings}, "experiments": tests}, "The call")
    found, rejects = Evaluation(), list[Reject]()

    def finished(engine: Engine, report: Report) -> None:
        found.update(report)
        found.html = standalone_page(replay_contents(engine, report, files=["a table"]))

    with tempfile.TemporaryDirectory(prefix="model-monitor-") as folder:
        tables = {"predictions": predictions, "outcomes": outcomes}
        files = ([] if table is None else [_saved(table, Path(folder, kind))] for kind, table in tables.items())
        watcher = Watcher(rejected=lambda reject: rejects.extend([reject] * (not rejects)), finished=finished)
        replay(whole.models, next(files), next(files), watcher, whole.experiments)
    example = "".join(f", such as {Path(each.origin).name}: {each.detail}" for each in rejects)
    if not found["events"]["accepted"]:
        raise UserError(f"No row was accepted{example}.")
    if rejects:
        warnings.warn(f"{found['events']['rejected']:,} rows were rejected{example}.", stacklevel=2)
    return found


def _plain(column: pa.ChunkedArray) -> Any:
    """Parquet cannot hold every kind of categorical."""
    if not pa.types.is_dictionary(column.type):
        return column
    values = column.to_pylist()
    # Such as the intervals of pandas.cut.
    return [None if value is None else str(value) for value in values] if _is_foreign(column.type) else values


def _is_foreign(categorical: pa.DataType) -> bool:
    return isinstance(categorical.value_type, pa.BaseExtensionType) or pa.types.is_nested(categorical.value_type)


def _saved(table: Any, path: Path) -> Path:
    try:
        # A pandas index with a name, such as the id, is a column.
        table = pa.table(table.reset_index() if any(getattr(getattr(table, "index", None), "names", ())) else table)
        table = pa.table(dict(zip(table.column_names, map(_plain, table.columns), strict=True)))
        # Uncompressed, so that the limit on a file's expansion does not apply to what is in memory already.
        pq.write_table(table, path, compression="none", use_dictionary=False)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise UserError(f"The {path.name} are no table that Arrow can read: {error}") from None
    return path
