"""From a command line to typed configs, and out through Hydra's launchers. Only this knows Hydra."""

import copy
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import version as hydra_version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from graphtrain.errors import InputError, import_extra, listing, suggest
from graphtrain.presets import GROUPS, choices, conf_folder
from graphtrain.schema import Config, SearchSpec, check, checked

_BUDGET = ("trials", "minutes", "refit")
_NEVER_SEARCHED = ("dataset", "split", "task", "monitor", "class_weights", "seed", "repeats", "num_devices", "link")
_PATHS = ("dataset.path", "dataset.test_path", "dataset.label_file", "split.path", "out")
_LISTS = ("dataset.label", "dataset.categorical", "dataset.ignore", "dataset.graph_features")
_NEVER_SWEPT = ("out", "dataset.delimiter", "dataset.decimal", "dataset.url")
# Hydra's grammar would split, convert or refuse ordinary paths and names, so these go around it.
_NAMES = ("name", "id", "positive", "text", "image", "node_type", "edge_type")
_ENCODERS = ("text.encoder", "image.encoder")
_VERBATIM = (*_PATHS, *_LISTS, *_NEVER_SWEPT, *_ENCODERS, *(f"dataset.{key}" for key in _NAMES), "split.column")


def _key(argument: str) -> str:
    if "=" not in argument and not argument.startswith("~"):
        raise InputError(
            f"Cannot understand '{argument}'. Write settings as KEY=VALUE, and quote a value that has spaces."
        )
    return argument.partition("=")[0].lstrip("+")


def _is_verbatim(key: str) -> bool:
    return key in _VERBATIM or key.startswith("dataset.columns.")


def _items(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    return [item.strip() for item in re.findall(r"""(?:^|,)(\s*"[^"]*"|\s*'[^']*'|(?:\[[^\]]*\]|[^,])*)""", text)]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _verbatim_value(key: str, text: str) -> Any:
    if text == "null":
        return None
    if key in _LISTS and text.startswith("[") and text.endswith("]"):
        return [_unquoted(item) for item in _items(text[1:-1]) if item]
    return _unquoted(text)


def _parsed(argument: str) -> Any:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException as error:
        key, _, value = argument.partition("=")
        raise InputError(
            f"Cannot understand '{argument}'. To take the value as text, quote it: '{key}=\"{value}\"'"
        ) from error


def _single(argument: str) -> Any:
    if (override := _parsed(argument)).is_sweep_override():
        raise InputError(f"'{argument}' has several values. Add -m to train with each of them.")
    return override


def expand_sweep(arguments: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """The keys that are swept, and the arguments of each job."""
    axes = []
    for argument in arguments:
        key, text = _key(argument), argument.partition("=")[2]
        if _is_verbatim(key):
            is_one = key in _NEVER_SWEPT or (key in _PATHS and Path(text).expanduser().exists())
            axes.append([argument] if is_one else [f"{key}={item}" for item in _items(text)])
        elif (override := _parsed(argument)).is_sweep_override():
            if not override.is_discrete_sweep():
                raise InputError(f"'{argument}' has no end of values. List them, or use `graphtrain tune`.")
            axes.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        else:
            axes.append([argument])
    swept = [_key(options[0]) for options in axes if len(options) > 1]
    return swept, [list(job) for job in itertools.product(*axes)]


def settings(arguments: Sequence[str]) -> dict[str, Any]:
    """Dotted keys and their values, with no config to compose them into."""
    found = {}
    for argument in arguments:
        key = _key(argument)
        found[key] = (
            _verbatim_value(key, argument.partition("=")[2]) if _is_verbatim(key) else _single(argument).value()
        )
    return found


def only_keys(changes: dict[str, Any], allowed: Sequence[str], verb: str) -> dict[str, Any]:
    for key in changes:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            raise InputError(f"`{verb}` cannot change {key}. {suggest(key, allowed)}")
    return changes


def with_settings(values: dict[str, Any], changes: dict[str, Any]) -> Config:
    values = copy.deepcopy(values)
    for key, value in changes.items():
        *sections, name = key.split(".")
        target = values
        for section in sections:
            target = target.setdefault(section, {})
            if not isinstance(target, dict):
                raise InputError(f"Unknown key '{key}': {section} has no keys below it.")
        target[name] = str(value) if isinstance(value, Path) else value
    # Absolute, so that the run can be resumed and reproduced from anywhere.
    for key in (*_PATHS, *_ENCODERS):
        section, _, name = key.rpartition(".")
        holder = values.get(section) if section else values
        if isinstance(holder, dict) and isinstance(holder.get(name), str) and holder[name]:
            path = Path(holder[name]).expanduser()
            # An encoder that is no folder is a name on the hub.
            if key in _PATHS or path.is_dir():
                holder[name] = str(path.absolute())
    config = check(values)
    dataset = config.dataset
    if dataset.name == "digits" and (dataset.path or dataset.pyg_class):
        return config.but(dataset=dataset.but(name=None))
    return config


@dataclass(frozen=True)
class Composer:
    """Our conf/, then the user's `directory`, which adds files and cannot replace ours."""

    directory: Path | None = None
    name: str = "config"

    def choices(self, group: str) -> list[str]:
        return choices(group, self.directory)

    def compose(self, arguments: Sequence[str], changes: dict[str, Any] | None = None) -> Config:
        """`changes` are dotted keys whose values are taken as they are."""
        overrides, verbatim = [], []
        for argument in arguments:
            key = _key(argument)
            if _is_verbatim(key):
                verbatim.append(argument)
            elif key in GROUPS:
                choice = _single(argument).value()
                if choice not in self.choices(key) and (key, choice) != ("experiment", None):
                    raise InputError(
                        f"There is no {key} '{choice}'. {suggest(choice, self.choices(key))}"
                        + " For your own files, use dataset.path=PATH." * (key == "dataset")
                    )
                overrides.append(argument.lstrip("+"))
            elif not is_launcher_setting(argument):
                _single(argument)
                # With ++ Hydra takes any key, and our schema refuses the wrong ones with better advice.
                overrides.append(argument if argument.startswith("~") else f"++{argument.lstrip('+')}")
        composed = self._load(overrides)
        try:
            values: Any = OmegaConf.to_container(
                OmegaConf.masked_copy(composed, [k for k in composed if k != "hydra"]), resolve=True
            )
        except OmegaConfBaseException as error:
            raise InputError(f"Cannot resolve the config: {error}") from error
        return with_settings(values, settings(verbatim) | (changes or {}))

    def compose_search(self, arguments: Sequence[str]) -> tuple[Config, SearchSpec]:
        """A key with one value is fixed; one with a list or an interval is searched over that."""
        fixed: list[str] = []
        space: dict[str, Any] = {}
        budget = settings([argument for argument in arguments if _key(argument) in _BUDGET])
        for argument in arguments:
            key = _key(argument)
            override = None if _is_verbatim(key) else _parsed(argument)
            if override is None or not override.is_sweep_override():
                fixed += [argument] * (key not in _BUDGET)
            elif override.is_interval_sweep():
                ends = override.value()
                space[key] = {"low": ends.start, "high": ends.end, "log": "log" in ends.tags}
            else:
                space["pool.name" if key == "pool" else key] = list(override.sweep_iterator())
        config = self.compose(fixed)
        defaults: dict[str, Any] = {}
        for name in ("default", config.model.layer):
            for folder in filter(None, (conf_folder(), self.directory)):
                if (file := folder / "search" / f"{name}.yaml").is_file():
                    defaults |= OmegaConf.to_container(OmegaConf.load(file))  # type: ignore[arg-type]
        given = {"pool.name" if key == "pool" else key for key in map(_key, fixed)}
        space = {key: options for key, options in defaults.items() if key not in given} | space
        spec = checked(
            SearchSpec, (budget if budget.keys() - {"refit"} else budget | {"trials": 30}) | {"space": space}
        )
        if spec.trials is None and spec.minutes is None:
            raise InputError("A search needs a budget: trials=N or minutes=M.")
        for key, options in spec.space.items():
            if key.split(".")[0] in _NEVER_SEARCHED or key in GROUPS:
                raise InputError(
                    f"{key} cannot be searched, since trials must be comparable. Run a search for each value."
                )
            with_settings(config.model_dump(), {key: options[0] if isinstance(options, list) else options.low})
        return config, spec

    def _loader(self) -> ConfigLoaderImpl:
        search_path = create_config_search_path(str(conf_folder()))
        if self.directory is not None:
            if not self.directory.is_dir():
                raise InputError(f"--config-dir {self.directory} is not a folder.")
            ours = [
                file.relative_to(conf_folder())
                for file in conf_folder().rglob("*.yaml")
                if file.parent.name != "search"
            ]
            if clashes := [file for file in ours if (self.directory / file).exists()]:
                raise InputError(
                    f"{self.directory} has files with built-in names, which Hydra would ignore: {listing(clashes)}. "
                    "Rename them."
                )
            search_path.append("user", f"file://{self.directory.absolute()}", SearchPathQuery("main"))
        hydra_version.setbase("1.3")
        setup_globals()
        return ConfigLoaderImpl(search_path)

    def _load(self, overrides: list[str]) -> Any:
        try:
            return self._loader().load_configuration(self.name, overrides, RunMode.RUN)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            cause = str(error).split("Config search path")[0].strip() or str(error.__cause__)
            raise InputError(f"Cannot compose the config: {cause}") from error


def is_launcher_setting(argument: str) -> bool:
    key = _key(argument)
    if key.startswith(("hydra/launcher", "hydra.launcher.")):
        return True
    if key.startswith("hydra"):
        raise InputError(
            f"Of Hydra's own keys, only hydra/launcher and hydra.launcher.* apply, not {key}. "
            "out=PATH names the output folder."
        )
    return False


def launcher_settings(arguments: Sequence[str]) -> list[str]:
    """Those of `arguments` that set up a launcher, checked."""
    arguments = [argument for argument in arguments if is_launcher_setting(argument)]
    for name in [argument.partition("=")[2] for argument in arguments if _key(argument) == "hydra/launcher"]:
        if name != "basic":
            extra = "joblib" if "joblib" in name or name == "local" else "submitit"
            import_extra(f"hydra_plugins.hydra_{extra}_launcher", extra, f"hydra/launcher={name}")
    if arguments:
        Composer()._load(arguments)
    return arguments


def check_recorded_launcher(arguments: Sequence[str], folder: Path) -> None:
    """Some launcher keys hold shell commands or class names, and a saved run may be someone else's."""
    for argument in arguments:
        if not re.fullmatch(r"\+*hydra[./]launcher(\.(?!_|setup|python)\w+)?=[\w.:,-]*", argument):
            raise InputError(
                f"{folder} was launched with '{argument}', which can run commands. If you trust it, add --trust-code."
            )


def launch(task: Callable[[int], Any], count: int, arguments: Sequence[str], folder: Path) -> None:
    """Call `task` with 0 to `count - 1`, through the launcher that `arguments` set up."""
    composer = Composer()
    # Our jobs write their own files and logs.
    silent = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null", "hydra.sweep.subdir=."]
    quoted = str(folder / "launcher").replace("'", r"\'").replace("${", r"\${")
    config = composer._load([*arguments, *silent, f"hydra.sweep.dir='{quoted}'"])
    # Launchers configure logging whether or not there is any.
    config.hydra.hydra_logging = {"version": 1, "root": {}, "disable_existing_loggers": False}
    context = HydraContext(composer._loader(), Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(context, lambda job: task(job.job), config)
    for result in launcher.launch([[f"+job={index}"] for index in range(count)], 0):
        _ = result.return_value
