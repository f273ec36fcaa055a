"""Writes every dashboard to `json/`, and prints the paths."""

from dashboards.files import rendered

for path, text in rendered().items():
    path.write_text(text, encoding="utf-8")
    print(path)
