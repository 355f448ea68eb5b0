"""What every rank but 0 does: take its share of the batches of the run that rank 0 leads."""

import sys

from graphtrain.commands.loading import open_data
from graphtrain.commands.run import prepare
from graphtrain.engines.devices import computing, resolve_device
from graphtrain.errors import RunError
from graphtrain.events import log
from graphtrain.training import distributed


def follow(team: distributed.Team, device: str) -> None:
    log.disabled = True
    distributed.join(team, resolve_device(device))
    try:
        config, digest, split, state = distributed.share()
        with computing(config.threads):
            data = open_data(config)
            if data.digest != digest:
                raise RunError(f"The data that rank {team.rank} reads differs from the data that rank 0 reads.")
            prepare(config, data, split).fit(state, team=team)
    finally:
        distributed.leave()
        log.disabled = False


if __name__ == "__main__":
    distributed.end_with_leader()
    if own_team := distributed.launched_team(1):
        try:
            follow(own_team, sys.argv[1])
        except RunError as error:
            sys.exit(f"Rank {own_team.rank}: {error}")
