"""Arguments and exit status. Heavy imports wait until a verb needs them, so --help is quick."""

import argparse
import json
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from graphtrain.errors import InputError, RunError, Terminated, suggest
from graphtrain.presets import GROUPS, choices
from graphtrain.version import __version__

# A verb does its work, then returns what prints the result and gives the exit status.
Show = Callable[[], int | None]
VERBS = {
    "train": "train a classifier; with -m, one for each combination of values",
    "inspect": "say what is in the data, and what is wrong with it",
    "evaluate": "score a saved model again, or on other data",
    "predict": "score new graphs with a saved model",
    "resume": "finish an interrupted run, study or sweep",
    "reproduce": "run it again, and say whether it matches",
    "compare": "set runs beside baselines, with paired tests",
    "tune": "search for settings on validation data only",
    "doctor": "check every layer on every device",
}


def _choices() -> str:
    lines = [f"  {group + '=':<12}{' '.join(choices(group))}" for group in GROUPS]
    return "\n".join(
        [
            "choices:",
            *lines,
            "",
            "examples:",
            "  graphtrain train model=gcn pool=mean",
            "  graphtrain train dataset.path=my_graphs/ model=gin split=kfold",
            "  graphtrain train -m batch_size=16,32,64,128",
            "  graphtrain train --cfg job        (prints every key with its value)",
        ]
    )


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    main_parser = argparse.ArgumentParser(
        "graphtrain", description="Train graph classifiers.", epilog=_choices(), **style
    )
    subparsers = main_parser.add_subparsers(title="verbs", metavar="VERB")
    verbs = {name: subparsers.add_parser(name, help=text, description=text, **style) for name, text in VERBS.items()}

    def add(names: str, *flags: str, **options: Any) -> None:
        for name in names.split():
            verbs[name].add_argument(*flags, **options)

    verbs["train"].epilog = _choices() + f"\n\nother verbs (graphtrain VERB --help): {' '.join(list(VERBS)[1:])}"
    for parser in (main_parser, verbs["train"]):
        parser.add_argument("--version", action="version", version=f"graphtrain {__version__}")
    add("evaluate resume reproduce", "run", type=Path, metavar="RUN", help="a folder that train wrote")
    add("predict", "model", type=Path, metavar="MODEL", help="a run, a study or a model file")
    add("predict", "input", type=Path, metavar="INPUT", help="graphs in any format that train reads")
    add("train inspect evaluate predict tune doctor", "settings", nargs="*", metavar="KEY=VALUE")
    add("train", "-m", "--multirun", action="store_true", help="sweep over values such as lr=0.01,0.001")
    add("train", "-c", "--cfg", choices=["job"], help="print the config and stop")
    add(
        "train inspect tune evaluate predict resume reproduce",
        "-cd",
        "--config-dir",
        type=Path,
        metavar="DIR",
        help="a folder with your own YAML files and modules",
    )
    add("train inspect tune", "-cn", "--config-name", default="config", metavar="NAME", help="the main YAML file")
    add("inspect", "--batch", action="store_true", help="print a batch of two graphs")
    add("predict", "--out", type=Path, required=True, metavar="FILE", help="a .csv or .parquet file")
    add("predict", "--embeddings", action="store_true", help="add each graph's pooled vector")
    add("compare", "runs", type=Path, nargs="+", metavar="RUN_OR_SWEEP")
    add("compare", "--out", type=Path, metavar="DIR", help="where the tables go")
    add("compare", "--metric", help="default: accuracy, or auroc for imbalanced and multilabel data")
    verbs["tune"].epilog = (
        "Also trials=30, minutes=M and refit=true. To set a key's range: "
        "model.layers=2,3,4 or 'lr=tag(log,interval(1e-4,1e-2))'."
    )
    add("doctor", "--soak", type=int, default=0, metavar="STEPS", help="also train this long and watch memory")
    add("inspect evaluate doctor", "--json", action="store_true", help="print JSON and nothing else")
    add(
        "evaluate predict resume reproduce compare",
        "--trust-code",
        action="store_true",
        help="import the classes that the run names",
    )
    return main_parser, verbs


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    main_parser, verbs = _parsers()
    if not arguments or arguments[0].startswith("-"):
        main_parser.parse_args(arguments or ["--help"])
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        if arguments[0] not in verbs:
            raise InputError(f"There is no verb '{arguments[0]}'. {suggest(arguments[0], verbs)}")
        options = verbs[arguments[0]].parse_intermixed_args(arguments[1:])
        options.command = shlex.join(["graphtrain", *arguments])
        return _run(arguments[0], options)
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except (KeyboardInterrupt, Terminated) as error:
        print("Interrupted.", *getattr(error, "__notes__", [])[-1:], file=sys.stderr)
        return 143 if isinstance(error, Terminated) else 130
    except BrokenPipeError:
        # Python would try the closed pipe again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _terminate(number: int, frame: object) -> NoReturn:
    raise Terminated


def _run(verb: str, options: argparse.Namespace) -> int:
    from graphtrain.events import listening
    from graphtrain.terminal import Display

    # Users' own layers are found beside their YAML files or in the working folder.
    for folder in (getattr(options, "config_dir", None), Path.cwd()) if getattr(options, "trust_code", True) else ():
        if folder is not None and str(folder.absolute()) not in sys.path:
            sys.path.append(str(folder.absolute()))
    # Whatever a library prints must not mix with the result.
    with listening(Display()), redirect_stdout(sys.stderr):
        show: Show = globals()[f"_{verb}"](options)
    return show() or 0


def _show_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def _show_training(result: Any) -> Show:
    from graphtrain import terminal

    def show() -> int:
        # A rank other than 0 has nothing to show.
        if result is None:
            return 0
        if hasattr(result, "summary"):
            terminal.show_sweep(result)
            return 1 if result.failed else 0
        if hasattr(result, "settings"):
            terminal.show_settings(result.settings, result.path)
        terminal.show_metrics(result.metrics, result.path)
        return 0

    return show


def _train(options: argparse.Namespace) -> Show:
    from graphtrain.config import Composer, launcher_settings

    composer = Composer(options.config_dir, options.config_name)
    launcher = launcher_settings(options.settings)
    if options.multirun and not options.cfg:
        from graphtrain.commands.sweep import sweep

        return _show_training(sweep(composer, options.settings, options.command, launcher))
    config = composer.compose(options.settings)
    if options.cfg:
        import yaml

        return lambda: print(yaml.safe_dump(config.model_dump(), sort_keys=False), end="")

    from graphtrain.commands.follow import in_team
    from graphtrain.commands.train import train

    return _show_training(in_team(config, lambda config: train(config, options.command, launcher)))


def _resume(options: argparse.Namespace) -> Show:
    from graphtrain.commands.follow import in_team
    from graphtrain.commands.resume import resume
    from graphtrain.runs.folder import RunFolder

    folder = RunFolder.open(options.run)
    if folder.kind != "run" or folder.is_finished:
        return _show_training(resume(options.run, options.trust_code))
    return _show_training(in_team(folder.config(), lambda _: resume(options.run, options.trust_code)))


def _tune(options: argparse.Namespace) -> Show:
    from graphtrain.config import Composer, launcher_settings

    config, search = Composer(options.config_dir, options.config_name).compose_search(options.settings)
    from graphtrain.commands.tune import tune

    return _show_training(tune(config, search, options.command, launcher_settings(options.settings)))


def _compare(options: argparse.Namespace) -> Show:
    from graphtrain.commands.compare import compare
    from graphtrain.terminal import show_comparison

    comparison, out = compare(options.runs, options.out, options.metric, options.trust_code)
    return lambda: show_comparison(comparison, out)


def _inspect(options: argparse.Namespace) -> Show:
    from graphtrain.config import Composer
    from graphtrain.terminal import show_inspection

    config = Composer(options.config_dir, options.config_name).compose(options.settings)
    from graphtrain.commands.inspect import inspect

    report, batch = inspect(config, options.batch)
    if options.json and batch is not None:
        report["batch"] = {name: batch[name].tolist() for name in ("x", "edge_index", "batch", "ptr")}
    return lambda: _show_json(report) if options.json else show_inspection(report, batch)


def _evaluate(options: argparse.Namespace) -> Show:
    from graphtrain.commands.evaluate import evaluate
    from graphtrain.terminal import show_metrics

    metrics = evaluate(options.run, options.settings, options.trust_code)
    return lambda: _show_json(metrics) if options.json else show_metrics(metrics)


def _predict(options: argparse.Namespace) -> Show:
    from graphtrain.commands.predict import predict
    from graphtrain.config import settings
    from graphtrain.terminal import say

    result = predict(
        options.model, options.input, options.out, settings(options.settings), options.embeddings, options.trust_code
    )
    unscored = f"; {result.unscored:,} have no score, and the status column says why" if result.unscored else ""
    return lambda: say(f"Wrote {result.rows:,} rows to {result.path}{unscored}")


def _reproduce(options: argparse.Namespace) -> Show:
    from graphtrain.commands.reproduce import reproduce
    from graphtrain.terminal import say

    result = reproduce(options.run, options.trust_code)

    def show() -> int:
        say(f"{'Reproduced' if result.matches else 'Mismatch'}. {result.verdict}")
        say(
            "\n".join(f"Differs in {line}" for line in result.differences)
            or "Data, code, versions and hardware are the same."
        )
        return 0 if result.matches else 1

    return show


def _doctor(options: argparse.Namespace) -> Show:
    from graphtrain.commands.doctor import doctor
    from graphtrain.config import only_keys, settings
    from graphtrain.terminal import show_doctor

    if options.soak < 0:
        raise InputError("--soak needs a number of steps from 1 up.")
    report = doctor(
        str(only_keys(settings(options.settings), ["device"], "doctor").get("device", "auto")), options.soak
    )

    def show() -> int:
        (_show_json if options.json else show_doctor)(report)
        return 0 if report["ok"] else 1

    return show
