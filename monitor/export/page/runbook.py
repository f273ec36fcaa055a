"""Renders the runbook as a web page, so that a notification can link to an entry where there is no internet.

`assets/runbook.md` is a link to `docs/runbook.md`, which a wheel holds as a copy.
"""

from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

from monitor.export.page.render import asset

_STYLE = """
main { max-width: 50rem; padding-block: 1.5rem 80vh; font-size: 1rem; }
main > * + *, li + li { margin-top: .6rem; }
h2 { margin-top: 2.2rem; } h3 { margin-top: 1.6rem; font-size: 1.1rem; } ul { padding-left: 2.5rem; }
h3:target { background: var(--warning-shade); outline: .4rem solid var(--warning-shade); }
table { display: block; overflow-x: auto; }
th, td { text-align: left; white-space: normal; overflow-wrap: normal; vertical-align: top; }
"""


@cache
def runbook_page() -> str:
    """Returns the page. Each entry's anchor is its alert's name in lower case, such as `#metricdrop`."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(asset("runbook.md"))
    for before, token in pairwise(tokens):
        if before.type == "heading_open":
            before.attrSet("id", token.content.lower().replace(" ", "-"))
        _name_other_pages(token.children or [])
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"<title>Runbook · model-monitor</title><style>{asset('page.css')}{_STYLE}</style></head><body>"
        '<div class="top"><header><a class="brand" href="./">model-monitor</a></header></div>'
        f"<main>{markdown.renderer.render(tokens, markdown.options, {})}</main></body></html>"
    )


def _name_other_pages(inline: list[Token]) -> None:
    """Turns each link to another page of the manual, which the daemon does not serve, into text that names the page."""
    page = ""
    for token in inline:
        if token.type == "link_open":
            page = str(token.attrs["href"]).partition("#")[0]
        if page and token.type in ("link_open", "link_close"):
            note = f' <span class="hint">(docs/{page})</span>'
            token.type, token.content = "html_inline", note if token.type == "link_close" else ""
