"""The search for one split's settings, with Optuna. A trial is never shown the test graphs."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtrain.commands.run import prepare
from graphtrain.config import with_settings
from graphtrain.data.dataset import Dataset
from graphtrain.data.splits import Split
from graphtrain.engines.devices import computing
from graphtrain.errors import import_extra
from graphtrain.events import log, part_of
from graphtrain.runs.checkpoint import Checkpoint
from graphtrain.runs.folder import describe_error
from graphtrain.schema import Config, Interval, SearchSpec
from graphtrain.training.module import GraphClassifier

_REPORT_EVERY = 5  # epochs
_NO_PRUNING_BEFORE = 15  # epochs


def require_optuna() -> Any:
    optuna = import_extra("optuna", "tune", "graphtrain tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


@dataclass(frozen=True)
class Search:
    config: Config
    spec: SearchSpec
    database: Path
    # This split's share of spec.minutes.
    seconds: float | None

    def study(self, seed: int = 0) -> Any:
        optuna = require_optuna()
        from sqlalchemy import URL, NullPool

        url = URL.create("sqlite", database=str(self.database))
        return optuna.create_study(
            storage=optuna.storages.RDBStorage(
                url.render_as_string(), {"poolclass": NullPool, "connect_args": {"timeout": 60}}
            ),
            study_name="graphtrain",
            load_if_exists=True,
            direction="minimize" if self.config.monitor == "loss" else "maximize",
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.MedianPruner(n_warmup_steps=_NO_PRUNING_BEFORE),
        )

    def trials(self, study: Any = None) -> list[Any]:
        """All but those that an interruption cut short."""
        return [t for t in (study or self.study()).get_trials(deepcopy=False) if not t.user_attrs.get("interrupted")]

    def forget_interrupted(self) -> None:
        optuna, study = require_optuna(), self.study()
        for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
            optuna.Trial(study, trial._trial_id).set_user_attr("interrupted", True)
            study.tell(trial.number, state=optuna.trial.TrialState.FAIL)

    def work(self, data: Dataset, split: Split, worker: int = 0, workers: int = 1) -> None:
        """Run trials until the budget is spent. Several workers may share the study."""
        optuna, study = require_optuna(), self.study()
        split = replace(split, test=split.test[:0])
        while True:
            trials = self.trials(study)
            spent = sum(trial.user_attrs.get("seconds", 0) for trial in trials) / workers
            if len(trials) >= (self.spec.trials or np.inf) or spent >= (self.seconds or np.inf):
                return
            # Seeded by the count, so that a resumed search goes on as it would have.
            seed = int(np.random.SeedSequence([self.config.seed, len(trials), worker]).generate_state(1)[0])
            study.sampler = optuna.samplers.TPESampler(seed=seed)
            trial = study.ask()
            # Another worker may have taken the last place meanwhile.
            place = sum(other.number < trial.number for other in self.trials(study))
            if place >= (self.spec.trials or np.inf):
                trial.set_user_attr("interrupted", True)
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                return
            with part_of("Trial", place, self.spec.trials or place + 1):
                # The first trial is the config as given, so the search starts from the defaults.
                self._run(study, trial, {} if place == 0 else self._suggest(trial), data, split)

    def _suggest(self, trial: Any) -> dict[str, Any]:
        def one(key: str, options: Interval | list[Any]) -> Any:
            if isinstance(options, list):
                return trial.suggest_categorical(key, options)
            is_whole = isinstance(options.low, int) and isinstance(options.high, int)
            return (trial.suggest_int if is_whole else trial.suggest_float)(
                key, options.low, options.high, log=options.log
            )

        return {key: one(key, options) for key, options in self.spec.space.items()}

    def _run(self, study: Any, trial: Any, settings: dict[str, Any], data: Dataset, split: Split) -> None:
        optuna, start = require_optuna(), time.perf_counter()
        monitored = f"val_{self.config.monitor}"

        def after_epoch(module: GraphClassifier) -> None:
            if module.epoch % _REPORT_EVERY == 0 and not module.is_done:
                trial.report(module.state.history[module.state.best_epoch][monitored], module.epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned

        try:
            with computing(self.config.threads):
                state = prepare(with_settings(self.config.model_dump(), settings), data, split).fit(
                    Checkpoint(), after_epoch
                )
            outcome = {"values": state.history[state.best_epoch][monitored]}
        except optuna.TrialPruned:
            outcome = {"state": optuna.trial.TrialState.PRUNED}
        except Exception as error:
            log.warning("A trial failed: %s", describe_error(error))
            trial.set_user_attr("cause", describe_error(error))
            outcome = {"state": optuna.trial.TrialState.FAIL}
        trial.set_user_attr("seconds", time.perf_counter() - start)
        study.tell(trial, **outcome)
