"""Lists the pages of the manual."""

import re

from tests.services.packages import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def found_in_pages(pattern):
    return [(page, found) for page in PAGES for found in re.findall(pattern, page.read_text(), re.DOTALL)]
