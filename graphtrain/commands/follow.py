"""What every rank but 0 does: take its share of the batches of the run that rank 0 leads."""

import sys
from collections.abc import Callable
from typing import TypeVar

from graphtrain.commands.loading import open_data
from graphtrain.commands.run import prepare
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.errors import InputError, RunError
from graphtrain.events import log
from graphtrain.schema import Config
from graphtrain.training import distributed

Outcome = TypeVar("Outcome")


def in_team(config: Config, lead: Callable[[Config], Outcome]) -> Outcome | None:
    """`lead(config)`, unless torchrun or srun started this process as a rank other than 0."""
    team = distributed.launched_team(config.num_devices)
    if team is None:
        return lead(config)
    if config.num_devices not in (1, team.size):
        raise InputError(
            f"num_devices={config.num_devices}, but {team.size} processes were launched. "
            "It counts those on all machines."
        )
    with distributed.member_of(team, resolve_device(config.device)):
        if team.rank == 0:
            return lead(config.but(num_devices=team.size))
        _follow(team)
    return None


def _follow(team: distributed.Team) -> None:
    log.disabled = True
    config, hashes, split, state = distributed.share()
    with computing(config.threads):
        data = open_data(config)
        if data.hashes != hashes:
            raise RunError(f"The data that rank {team.rank} reads differs from the data that rank 0 reads.")
        prepare(config, data, split).fit(state, team=team)


if __name__ == "__main__":
    distributed.end_with_leader()
    if own_team := distributed.launched_team(1):
        try:
            with distributed.member_of(own_team, resolve_device(sys.argv[1])):
                _follow(own_team)
        except RunError as error:
            sys.exit(f"Rank {own_team.rank}: {error}")
