"""Several processes that train one network. Rank 0 leads: it alone reads results and writes files."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy

from graphtrain.errors import RunError

_RENDEZVOUS = "GRAPHTRAIN_RENDEZVOUS"
# The others wait this long while rank 0 packs data or scores a split.
_TIMEOUT = timedelta(hours=2)
_GRACE_SECONDS = 15


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    local_rank: int

    def device(self, device: torch.device) -> torch.device:
        """Slurm may show each task only its own GPU."""
        if device.type != "cuda":
            return device
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())


def launched_team(num_devices: int) -> Team | None:
    """The team that torchrun, srun or our own rank 0 started this process in."""
    environment = os.environ
    if int(environment.get("WORLD_SIZE", 1)) > 1 and "RANK" in environment:
        return Team(int(environment["RANK"]), int(environment["WORLD_SIZE"]), int(environment.get("LOCAL_RANK", 0)))
    # Several Slurm tasks may also be independent runs, so they must ask to be a team.
    if num_devices > 1 and int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Team(*(int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")))
    return None


def _join(team: Team, device: torch.device, rendezvous: str | None = None) -> None:
    rendezvous = rendezvous or os.environ.get(_RENDEZVOUS)
    if rendezvous is None and "RANK" not in os.environ:
        # Lightning's own Slurm environment refuses a plain `srun -n N`.
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        port = os.environ.get("MASTER_PORT") or 15000 + int(os.environ["SLURM_JOB_ID"]) % 10000
        rendezvous = f"tcp://{os.environ.get('MASTER_ADDR') or first_node}:{port}"
    if device.type == "cuda":
        torch.cuda.set_device(team.device(device))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous, _TIMEOUT, team.size, team.rank)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def share(message: Any = None) -> Any:
    """Rank 0's message, on every rank."""
    box = [message]
    dist.broadcast_object_list(box, src=0)
    return box[0]


@contextmanager
def leading(
    size: int, device: torch.device, follower: list[str], on_stuck: Callable[[RunError], None]
) -> Iterator[Team]:
    """Lead a team for one run, starting its other processes with `follower` unless a launcher did."""
    team = launched_team(size)
    with _started(size, device, follower, on_stuck) if team is None else nullcontext(team) as team, _peer_errors():
        yield team


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise RunError("Another training process died or gave up, so this one stops.") from error
        raise


@contextmanager
def member_of(team: Team, device: torch.device) -> Iterator[None]:
    """Ranks meet before any work, so that one that fails early does not leave the others waiting."""
    _join(team, device)
    try:
        with _peer_errors():
            yield
    finally:
        _leave()


@contextmanager
def _started(
    size: int, device: torch.device, follower: list[str], on_stuck: Callable[[RunError], None]
) -> Iterator[Team]:
    over = threading.Event()

    def watch(process: subprocess.Popen[bytes]) -> None:
        # Waiting for a dead peer to join, or in NCCL, blocks where no exception can reach.
        if process.wait() != 0 and not over.wait(_GRACE_SECONDS):
            on_stuck(RunError(f"One of the {size} training processes died with status {process.returncode}."))
            os._exit(1)

    with tempfile.TemporaryDirectory() as folder, _on_loopback():
        # Through a file, so that no port listens beyond this machine.
        rendezvous = Path(folder, "rendezvous").as_uri()
        shared = {_RENDEZVOUS: rendezvous, "WORLD_SIZE": str(size), "PYTHONPATH": os.pathsep.join(sys.path)}
        processes = [
            subprocess.Popen(
                follower,
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            for rank in range(1, size)
        ]
        for process in processes:
            threading.Thread(target=watch, args=(process,), daemon=True).start()
        try:
            team = Team(0, size, 0)
            _join(team, device, rendezvous)
            yield team
        finally:
            over.set()
            for process in processes:
                process.kill()
                process.communicate()
            _leave()


@contextmanager
def _on_loopback() -> Iterator[None]:
    name = "GLOO_SOCKET_IFNAME"
    is_ours = sys.platform == "linux" and name not in os.environ
    if is_ours:
        os.environ[name] = "lo"
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def end_with_leader() -> None:
    """In a process that rank 0 started: its end of our input closes when it dies."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


class _Cluster(LightningEnvironment):
    """Tells Lightning of a team that has already met."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self.team = team

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self.team.size

    def global_rank(self) -> int:
        return self.team.rank

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.team.rank

    def teardown(self) -> None:
        """The environment's variables are not Lightning's to remove."""


def ddp_options(team: Team, device: torch.device, may_skip_parameters: bool) -> dict[str, Any]:
    # Each process is a node with one device, which fits any layout of processes over machines.
    strategy = DDPStrategy(cluster_environment=_Cluster(team), find_unused_parameters=may_skip_parameters)
    return {"strategy": strategy, "num_nodes": team.size, "devices": [device.index] if device.type == "cuda" else 1}
