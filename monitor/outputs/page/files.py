"""The scripts and the style sheet."""

from functools import cache
from importlib.resources import files

import xxhash

PLOTLY = "plotly.min.js"
ASSETS = {"page.css": "text/css", **dict.fromkeys((PLOTLY, "charts.js", "page.js"), "text/javascript")}
"""With their media types, in the order that they load."""


@cache
def asset(name: str) -> str:
    folder = files("plotly") / "package_data" if name == PLOTLY else files("monitor.outputs.page") / "assets"
    return (folder / name).read_text(encoding="utf-8")


@cache
def digest(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(asset(name).encode())
