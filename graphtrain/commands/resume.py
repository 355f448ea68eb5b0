"""`graphtrain resume`: finish an interrupted run, study or sweep."""

from pathlib import Path

from graphtrain.commands.sweep import SweepResult, finish_sweep
from graphtrain.commands.train import Result, train
from graphtrain.commands.tune import tune
from graphtrain.config import check_recorded_launcher
from graphtrain.events import log
from graphtrain.runs.folder import RunFolder
from graphtrain.runs.model_file import require_trust
from graphtrain.schema import Config, SearchSpec, check


def resume(path: Path, trust_code: bool) -> Result | SweepResult:
    folder = RunFolder.open(path)
    if folder.is_finished and folder.kind != "sweep":
        log.info("%s has finished already", folder.path)
        return Result(folder.path, folder.metrics())
    # Refuse a live run before reading its data.
    with folder.locked():
        record = folder.provenance()
    if record["launcher"] and not trust_code:
        check_recorded_launcher(record["launcher"], folder.path)
    if folder.kind == "sweep":
        plan = folder.values()
        for job in plan["jobs"]:
            if job["config"]:
                check_trust(check(job["config"]), folder, trust_code)
        return finish_sweep(folder, plan, record, is_new=False)
    config = folder.config()
    check_trust(config, folder, trust_code)
    if folder.kind == "search":
        return tune(
            config, SearchSpec.model_validate(record["search"]), record["command"], record["launcher"], resuming=True
        )
    return train(config, record["command"], record["launcher"], resuming=True)


def check_trust(config: Config, folder: RunFolder, trust_code: bool) -> None:
    """A saved config may be someone else's."""
    if config.model.runs_user_code:
        require_trust(folder.path, config.model.name, trust_code)
    if config.dataset.pyg_class:
        require_trust(folder.path, config.dataset.pyg_class, trust_code)
