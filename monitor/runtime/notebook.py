"""Provides `monitor.evaluate`, which replays tables that are in memory, as in a notebook.

The tables are written to temporary Parquet files, and then go through an ordinary replay.
"""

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
from monitor.runtime.replay.run import ReplayCallbacks, replay

FRAME_HEIGHT = 900


class Evaluation(dict[str, Any]):
    """A report that a notebook displays as the HTML page. `html` has that page, as one self-contained file."""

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
    """Replays tables of events, and returns the report.

    Raises UserError if the settings are wrong or no row can be read. If some rows are rejected, one warning gives their
    count and an example.

    Args:
        predictions: A pandas, Polars or Arrow table with one prediction in each row. A row may hold its own label.
        outcomes: A table of outcomes, which are joined with the predictions by id, or as `labels.join_on` says.
        name: The model's name in the report.
        experiments: Experiments on this model by name, each with its settings as in the configuration.
        **settings: The model's settings as in the configuration, such as `task="binary", segments=["country"]`.
    """
    own_experiments = {key: {"model": name} | experiment for key, experiment in (experiments or {}).items()}
    configured = validated({"models": {name: settings}, "experiments": own_experiments}, "The call")
    evaluation, example = Evaluation(), ""

    def keep_first_reject(reject: Reject) -> None:
        nonlocal example
        example = example or f", such as {Path(reject.origin).name}: {reject.detail}"

    def render(engine: Engine, report: Report) -> None:
        evaluation.update(report)
        evaluation.html = standalone_page(replay_contents(engine, report, files=["a table"]))

    with tempfile.TemporaryDirectory(prefix="model-monitor-") as folder:
        prediction_files, outcome_files = (
            [] if table is None else [_write_parquet(table, Path(folder, kind))]
            for kind, table in {"predictions": predictions, "outcomes": outcomes}.items()
        )
        callbacks = ReplayCallbacks(rejected=keep_first_reject, finished=render)
        replay(configured.models, prediction_files, outcome_files, callbacks, configured.experiments)
    if not evaluation["events"]["accepted"]:
        raise UserError(f"No row was accepted{example}.")
    if example:
        warnings.warn(f"{evaluation['events']['rejected']:,} rows were rejected{example}.", stacklevel=2)
    return evaluation


def _without_dictionary(column: pa.ChunkedArray) -> Any:
    """Turns a categorical column into plain values, since Parquet cannot hold every kind of categorical.

    Categories of a nested or extension type, such as the intervals of `pandas.cut`, become text.
    """
    if not pa.types.is_dictionary(column.type):
        return column
    values, value_type = column.to_pylist(), column.type.value_type
    if isinstance(value_type, pa.BaseExtensionType) or pa.types.is_nested(value_type):
        return [None if value is None else str(value) for value in values]
    return values


def _write_parquet(table: Any, path: Path) -> Path:
    try:
        # A pandas index with a name, such as the id, becomes a column.
        index_names = getattr(getattr(table, "index", None), "names", ())
        table = pa.table(table.reset_index() if any(index_names) else table)
        table = pa.table(dict(zip(table.column_names, map(_without_dictionary, table.columns), strict=True)))
        # The file is uncompressed, so that the reader's limit on the compression ratio cannot refuse it.
        pq.write_table(table, path, compression="none", use_dictionary=False)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise UserError(f"The {path.name} are not a table that Arrow can read: {error}") from None
    return path
