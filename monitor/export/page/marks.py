"""Builds the JSON that describes one chart. plot.js draws it as SVG, and charts.js makes it interactive.

A chart has two axes, marks that are drawn in order, and tooltips. Positions are in the units of the axes, and a time
axis counts milliseconds since 1970. A colour is the name of a CSS variable of the theme, such as "--accent".
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from monitor.export.page.formats import visible

Json = dict[str, Any]
Positions = Sequence[float | None]
Dash = Literal["solid", "dashed", "dotted"]


def chart(x: Json, y: Json, marks: Iterable[Json], tooltips: Iterable[Json]) -> Json:
    """The arrow keys visit the tooltips in the order that they are given."""
    return {"x": x, "y": y, "marks": [*marks], "tooltips": [*tooltips]}


def axis(
    low: float, high: float, kind: Literal["number", "count", "share", "time", "day"] = "number", title: str = ""
) -> Json:
    """`kind` chooses the ticks. The user can zoom in on an x axis of the kind "time"."""
    return {"range": [low, high], "kind": kind, "title": title}


def names_axis(names: Sequence[str]) -> Json:
    """Makes a y axis with the first name at the top. The names are at the positions 0, 1, 2 and so on."""
    return {"range": [len(names) - 0.5, -0.5], "kind": "names", "names": [*map(visible, names)]}


def line(x: Positions, y: Positions, colour: str, width: float = 2, dash: Dash = "solid") -> Json:
    """Joins points with a line. A y of None leaves a gap."""
    return {"type": "line", "x": x, "y": _rounded(y), "colour": colour, "width": width, "dash": dash}


def area(x: Positions, y: Positions, colour: str) -> Json:
    """Fills the outline through some points. A y of None starts another outline."""
    return {"type": "area", "x": x, "y": _rounded(y), "colour": colour}


def points(x: Positions, y: Positions, colour: str, symbol: Literal["dot", "ring", "diamond"] = "dot") -> Json:
    """Draws a symbol at each point whose y is not None."""
    drawn = [at for at, value in enumerate(y) if value is not None]
    return {"type": symbol, "x": [x[at] for at in drawn], "y": _rounded(y[at] for at in drawn), "colour": colour}


def bars(boxes: Iterable[tuple[float, float, float, float]], colour: str) -> Json:
    """Fills rectangles, each given as (x0, x1, y0, y1)."""
    return {"type": "bars", "boxes": [*boxes], "colour": colour}


def shade(start: float, end: float, colour: str) -> Json:
    """Shades the chart's whole height between two positions on the x axis."""
    return {"type": "shade", "x": [start, end], "colour": colour}


def rule(on: Literal["x", "y"], at: float, colour: str, dash: Dash = "dashed") -> Json:
    """Draws a line across the chart, through one position of the axis `on`."""
    return {"type": "rule", "on": on, "at": at, "colour": colour, "width": 1.3, "dash": dash}


def tooltip(
    title: str,
    rows: Iterable[tuple[str, str]],
    *,
    x: float | None = None,
    y: float | None = None,
    size: float = 0,
    link: Mapping[str, str] | None = None,
) -> Json:
    """Makes a tooltip, whose rows are each a colour and a text. The chart shows the tooltip nearest to the pointer.

    A tooltip with only an `x` belongs to a column that is `size` wide, and one with only a `y` to a row that is `size`
    high. A click on that column or row puts the parameters in `link` into the page's address.
    """
    texts = {"title": visible(title), "rows": [(colour, visible(text)) for colour, text in rows]}
    optional = {"x": x, "y": y, "size": size, "link": link}
    return texts | {key: value for key, value in optional.items() if value is not None}


def milliseconds(time: int) -> int:
    """Converts a time in microseconds to its position on a time axis."""
    return time // 1000


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    """Keeps seven significant digits, which keeps the page small."""
    return [None if value is None else float(f"{value:.7g}") for value in values]
