"""The column names that are looked for in a file."""

from collections.abc import Iterable, Sequence

from monitor.config.model import EVENT_FIELDS, ModelSettings


class Headers:
    def __init__(self, wanted: Iterable[str], numeric: Iterable[str], if_none: str) -> None:
        self.numeric = set(numeric)
        self.if_none = if_none
        """What to say of a file that has none of them."""
        self._wanted = set(wanted)
        self._by_spelling = {_spelling(name): name for name in sorted(self._wanted)}

    @classmethod
    def of(cls, models: Iterable[ModelSettings]) -> "Headers":
        wanted, numbers = set[str](), set[str]()
        for model in models:
            probabilities = [f"proba_{name}" for name in model.classes]
            numeric = ["score", "grade", *probabilities, *model.values, *["prediction", "label"] * (not model.classes)]
            numeric += [name for name, kind in model.features.items() if kind == "numeric"]
            numbers |= _columns(model, numeric)
            wanted |= _columns(model, [*EVENT_FIELDS, *model.features, *model.segments, *numeric])
        return cls(
            wanted, numbers, "no header names a field such as id, score or label; name your columns under `fields`"
        )

    def knows(self, name: str) -> bool:
        return _spelling(name) in self._by_spelling

    def rename(self, names: Sequence[str]) -> list[str]:
        """Case and stray spaces do not matter, unless another column has the very name."""
        likely = [name if name in self._wanted else self._by_spelling.get(_spelling(name), name) for name in names]
        renamed = [name if wanted in names else wanted for name, wanted in zip(names, likely, strict=True)]
        for name in self._wanted.intersection(renamed):
            if renamed.count(name) > 1:
                raise ValueError(f"{renamed.count(name)} columns are called {name}; rename or remove all but one")
        return renamed


def _columns(model: ModelSettings, fields: Iterable[str]) -> set[str]:
    return {path for name in fields for path in model.fields.get(name, (name,)) or ()}


def _spelling(name: str) -> str:
    return "_".join(name.casefold().split())
