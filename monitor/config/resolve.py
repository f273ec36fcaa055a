"""Decides which definitions of a configuration's files go into the settings.

An included file is applied whole or not at all. A wrong one is replaced by its last good definitions, which can in turn
break an experiment in another file. So the definitions are validated in rounds, until a round finds nothing new.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import replace

from monitor.config.base import Problem
from monitor.config.configuration import Configuration, Fault
from monitor.config.experiment import ExperimentSettings, model_problems, with_covariate_fields
from monitor.config.include import printable
from monitor.config.last_good import KINDS, MAIN, Definition, FileStatus, Kind, LastGood, WrongFile
from monitor.config.match import named_models, no_such_model, unknown_labels
from monitor.config.model import ModelSettings
from monitor.config.settings import MAX_EXPERIMENTS, MAX_MODELS, Settings, arms_problem, halves_problem
from monitor.core.errors import UserError

Trial = Callable[[str, ModelSettings, bool], Problem | None]
"""Tries a valid model against its stored state and its reference files.

The arguments are the model's name, its settings, and whether those are its last good ones.
"""
_LIMITS: dict[Kind, int] = {"models": MAX_MODELS, "experiments": MAX_EXPERIMENTS}


def resolve_strictly(configuration: Configuration) -> Settings:
    """Return the settings, or raise UserError with the errors of every wrong file."""
    resolver = _Resolver(configuration, LastGood(), (), lambda *_: None)
    resolver.validate()
    resolver.check_main_file()
    resolver.refuse(configuration.files)
    return resolver.settings()


def resolve(configuration: Configuration, last_good: LastGood, stored: Collection[str], trial: Trial) -> Settings:
    """Return the settings, with the last good definitions in place of each wrong included file.

    `stored` names the models that have state. Raises UserError if the main file is wrong, or no model is left to run.
    """
    resolver = _Resolver(configuration, last_good, stored, trial)
    while resolver.validate():
        resolver.refuse([MAIN])
    resolver.check_main_file()
    resolver.refuse([MAIN] if resolver.models else configuration.files)
    return resolver.settings()


class _Resolver:
    def __init__(self, config: Configuration, last_good: LastGood, stored: Collection[str], trial: Trial) -> None:
        self._config, self._last_good, self._stored, self._trial = config, last_good, stored, trial
        self._faults: defaultdict[str, list[Fault]] = defaultdict(list)
        """Has an entry for each wrong file, with the faults that made it wrong."""
        self._faults.update({name: [] for name, file in config.files.items() if file.error})
        for fault in (*config.problems, *config.layout_faults):
            self._faults[fault.file].append(fault)
        self._set_aside = {name for name in self._faults if name != MAIN}
        """The wrong files whose definitions are no longer tried."""
        self._unusable: dict[tuple[Kind, str], str] = {}
        """Why each of these last good definitions cannot be used either."""
        self._waiting: set[str] = set()
        """The experiments that do not fit their model while its file is wrong."""
        self._validated: dict[tuple[Kind, str, bool, tuple[str, ...]], tuple[Any, list[Problem]]] = {}
        self._tried: dict[tuple[str, bool], tuple[ModelSettings, Problem | None]] = {}
        self._without_reference: set[str] = set()
        self._current = {kind: self._without_duplicates(kind) for kind in KINDS}
        self._chosen: dict[Kind, dict[str, Definition]] = {}
        self.models: dict[str, ModelSettings] = {}
        self._experiments: dict[str, ExperimentSettings] = {}

    def validate(self) -> bool:
        """Run one round, and return whether it found anything new."""
        if self._config.has_wrong_defaults:
            return False
        before = len(self._set_aside), len(self._unusable), len(self._waiting), MAIN in self._faults
        self._chosen = {kind: self._choose(kind) for kind in KINDS}
        models, experiments = (
            {name: self._config.document(each) for name, each in self._usable(kind).items()} for kind in KINDS
        )
        self.models = self._validate_each("models", with_covariate_fields(models, experiments))
        self._experiments = self._validate_each("experiments", experiments)
        for name, experiment in self._experiments.items():
            self._check_experiment(name, experiment)
        for kind in KINDS:
            self._check_count(kind)
        for name, model in self.models.items():
            if not self._config.problems and self._config.daemon.cluster and (text := halves_problem(name, model)):
                self._fail("models", name, [((name, "predictions", "format"), f"a cluster {text}")])
            self._try_model(name)
        self._set_aside |= self._faults.keys() - {MAIN}
        return before != (len(self._set_aside), len(self._unusable), len(self._waiting), MAIN in self._faults)

    def check_main_file(self) -> None:
        """Check the receivers' `match`. A model that was removed, or whose file is wrong, may still be named there."""
        if not (self._faults or self.models):
            self._faults[MAIN].append(Fault(MAIN, ("models",), "required"))
        if MAIN in self._faults:
            return
        tag_names = self._tag_names()
        for at, receiver in enumerate(self._config.daemon.notify):
            problems = [
                problem
                for problem in unknown_labels(receiver.match, tag_names)
                if not self._wrong_file_may_have(str(problem[0][0]))
            ]
            for name in named_models(receiver.match):
                is_excused = name in self._stored or self._wrong_file_may_have(name)
                if name not in self.models and name not in self._chosen["models"] and not is_excused:
                    problems.append((("model",), no_such_model(self.models, name)))
            for key_path, text in problems:
                self._faults[MAIN].append(Fault(MAIN, ("notify", at, "match", *key_path), text))

    def refuse(self, files: Collection[str]) -> None:
        """Raise UserError if any of these files is wrong."""
        if wrong := [name for name in files if name in self._faults]:
            raise UserError("\n".join(self._config.describe(name, self._faults[name]) for name in wrong))

    def settings(self) -> Settings:
        config = self._config
        last_good = LastGood(self._chosen, config.defaults, sorted(self._tag_names()))
        wrong = tuple(self._wrong_file(name) for name in config.files if name in self._faults)
        absent = (name for name in self._stored if name not in self.models)
        suspended = frozenset(
            name for name in absent if name in self._chosen["models"] or self._wrong_file_may_have(name)
        )
        update = {"models": self.models, "experiments": self._experiments, "defaults": config.defaults}
        return config.daemon.model_copy(update=update).with_files(FileStatus(last_good, wrong, suspended))

    # Choosing the definitions

    def _without_duplicates(self, kind: Kind) -> dict[str, Definition]:
        """Return the files' definitions. A name that is defined twice stays with the file that had it before."""
        by_name = defaultdict(list)
        for sections in self._config.definitions.values():
            for name, definition in sections[kind].items():
                by_name[name].append(definition)
        chosen = {}
        for name, definitions in by_name.items():
            before = self._last_good.of(kind).get(name)
            chosen[name] = next((each for each in definitions if before and each.file == before.file), definitions[0])
            for file in (each.file for each in definitions if each is not chosen[name]):
                text = f"is also defined in {self._config.place(chosen[name].file, (kind, name))}"
                self._faults[file].append(Fault(file, (kind, name), text))
        return chosen

    def _choose(self, kind: Kind) -> dict[str, Definition]:
        """Return the definitions to try, file by file. That order is the same whether or not a file is wrong."""
        chosen = {name: each for name, each in self._current[kind].items() if each.file not in self._set_aside}
        if kind == "experiments":
            chosen = {name: each for name, each in chosen.items() if name not in self._waiting}
        for name, before in self._last_good.of(kind).items():
            if kind == "experiments" and name in self._waiting and name in self._current[kind]:
                chosen[name] = replace(before, file=self._current[kind][name].file)
            elif name not in chosen and (file := self._claimant(kind, name, before)):
                chosen[name] = replace(before, file=file)
        ranks = {file: rank for rank, file in enumerate(self._config.files)}
        return dict(sorted(chosen.items(), key=lambda entry: ranks[entry[1].file]))

    def _claimant(self, kind: Kind, name: str, before: Definition) -> str | None:
        """Return the wrong file that keeps a last good definition: its own, or one that it may have been moved to."""
        if before.file in self._set_aside:
            return before.file
        is_gone = before.file not in self._config.files
        for file in sorted(self._set_aside):
            may_be_renamed = is_gone and (fnmatchcase(before.file, file) or self._is_unknown(file))
            if may_be_renamed or self._config.may_define(file, kind, name):
                return file
        return None

    def _is_unknown(self, file: str) -> bool:
        """Say whether nothing shows what a file defines: it has no text, and was never good."""
        if self._config.files[file].uncommented:
            return False
        return not any(fnmatchcase(each.file, file) for each in self._last_good.of("models").values())

    def _wrong_file_may_have(self, word: str) -> bool:
        return any(self._is_unknown(file) or self._config.files[file].mentions(word) for file in self._set_aside)

    def _usable(self, kind: Kind) -> dict[str, Definition]:
        return {name: each for name, each in self._chosen[kind].items() if (kind, name) not in self._unusable}

    def _is_fallback(self, kind: Kind, name: str) -> bool:
        return self._chosen[kind][name] is not self._current[kind].get(name)

    def _is_unchanged(self, kind: Kind, name: str) -> bool:
        before = self._last_good.of(kind).get(name)
        return before is not None and before.keys == self._chosen[kind][name].keys

    # Validating them

    def _validate_each(self, kind: Kind, documents: Mapping[str, Any]) -> dict[str, Any]:
        valid = {}
        for name, document in documents.items():
            covariates = document.get("covariate_fields", ()) if isinstance(document, dict) else ()
            key = kind, name, self._is_fallback(kind, name), tuple(covariates) if isinstance(covariates, tuple) else ()
            if key not in self._validated:
                self._validated[key] = self._config.validate(kind, name, self._chosen[kind][name], document)
            settings, problems = self._validated[key]
            if problems:
                self._fail(kind, name, problems)
            else:
                valid[name] = settings
        return valid

    def _try_model(self, name: str) -> None:
        """Try an included model. If a model's last good settings name a missing reference file, run it without."""
        model, is_kept = self.models[name], self._is_fallback("models", name)
        if self._chosen["models"][name].file == MAIN:
            return  # Loading the model tries it, and a refusal then changes nothing.
        if (name, is_kept) not in self._tried or self._tried[name, is_kept][0] is not model:
            self._tried[name, is_kept] = model, self._trial(name, model, is_kept)
        if problem := self._tried[name, is_kept][1]:
            if is_kept and problem[0] == ("reference",):
                self.models[name] = model.model_copy(update={"reference": {}})
                self._without_reference.add(name)
            else:
                self._fail("models", name, [((name, *problem[0]), problem[1])])

    def _fail(self, kind: Kind, name: str, problems: list[Problem], culprit: str | None = None) -> None:
        """Record a definition's problems against `culprit`, which by default is the definition's own file."""
        definition = self._chosen[kind][name]
        if self._is_fallback(kind, name) and culprit is None:
            self._unusable[kind, name] = self._config.hide_variables(problems[0][1])
            return
        if kind == "models" and self._is_unchanged(kind, name) and self._is_broken_by_defaults(name):
            culprit = MAIN
        faults = [Fault(definition.file, (kind, *key_path), text) for key_path, text in problems]
        self._faults[definition.file if culprit is None else culprit] += faults

    def _is_broken_by_defaults(self, model: str) -> bool:
        """Say whether the defaults have just been edited, and the model is fine under those that it had."""
        config, before = self._config, self._last_good.of("models")[model]
        if config.defaults in (self._last_good.defaults, before.defaults):
            return False
        experiments = {name: config.document(each) for name, each in self._usable("experiments").items()}
        document = with_covariate_fields({model: config.document(before)}, experiments)[model]
        settings, _ = config.validate("models", model, before, document)
        return settings is not None and not self._trial(model, settings, True)

    def _check_experiment(self, name: str, experiment: ExperimentSettings) -> None:
        """Check an experiment against its model. If they are in different files, the one that changed is wrong."""
        config, own_file = self._config, self._chosen["experiments"][name].file
        if not config.problems and config.daemon.cluster and (text := arms_problem(name, experiment)):
            self._fail("experiments", name, [((name,), f"a cluster {text}")])
        model = self._chosen["models"].get(experiment.model)
        if experiment.model in self.models:
            problems = [((name, *at), text) for at, text in model_problems(experiment, self.models[experiment.model])]
        elif model and ("models", experiment.model) not in self._unusable:
            return  # The model is invalid, and its errors are reported instead.
        else:
            problems = [((name, "model"), no_such_model(self._chosen["models"]))]
        if not problems:
            return
        holder = model or self._last_good.of("models").get(experiment.model)
        file = holder.file if holder else None
        if file in self._set_aside or (not model and self._wrong_file_may_have(experiment.model)):
            if self._is_fallback("experiments", name):
                self._fail("experiments", name, problems)
            else:
                self._waiting.add(name)
        elif file in config.files and file != own_file and self._is_unchanged("experiments", name):
            self._fail("experiments", name, problems, culprit=file)
        else:
            self._fail("experiments", name, problems)

    def _check_count(self, kind: Kind) -> None:
        """Fail the file that has brought the last of too many definitions."""
        if len(self._chosen[kind]) > _LIMITS[kind]:
            new = [each.file for name, each in self._chosen[kind].items() if name not in self._last_good.of(kind)]
            file = new[-1] if new else MAIN
            self._faults[file].append(Fault(file, (kind,), f"has too many entries; the limit is {_LIMITS[kind]:,}"))

    # Describing the result

    def _tag_names(self) -> set[str]:
        return {*self._last_good.tag_names, *(tag for model in self.models.values() for tag in model.tags)}

    def _wrong_file(self, file: str) -> WrongFile:
        own = {name: each for name, each in self._current["models"].items() if each.file == file}
        own |= {name: each for name, each in self._chosen["models"].items() if each.file == file}
        lines = [self._config.describe(file, self._faults[file])]
        for (kind, name), cause in self._unusable.items():
            if self._chosen[kind][name].file == file:
                lines.append(printable(f"  The last good settings of {name} cannot be used either: {cause}"))
        for name in sorted(own.keys() & self._without_reference):
            lines.append(f"  {name} runs without its `reference`, which cannot be read.")
        tags = {printable(name): self._config.valid_tags(each) for name, each in own.items()}
        tags = tags or dict(self._other_owners(file))
        tags = tags or {"": self._config.valid_tags(Definition(file, "", {}, self._config.defaults))}
        kept = tuple(name for name in own if name in self.models)
        stopped = tuple(printable(name) for name in own if name not in self.models)
        return WrongFile(file, "\n".join(lines), kept, stopped, tags)

    def _other_owners(self, file: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the models and tags to alert for a file that owns no model: its duplicates and experiments' models."""
        written = self._config.definitions.get(file, {})
        yield from (
            (printable(name), self._config.valid_tags(each)) for name, each in written.get("models", {}).items()
        )
        experiments = [*written.get("experiments", {}).values(), *self._chosen["experiments"].values()]
        for each in experiments:
            name = str(each.keys.get("model")) if each.file == file and isinstance(each.keys, dict) else ""
            if name in self.models:
                yield name, self.models[name].tags
