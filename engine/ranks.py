"""The ranks: what they tell each other, how each takes a device and joins the rest, and how they share a model.

Under plain `python` there is one rank and no process group, and the same calls work.
"""

import ctypes
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist

# These two come before any process group, ours or a caller's. Imported after one, they would keep it as a default
# argument. Its threads would then outlive destroy_process_group, and could abort the process as it exits.
import torch.distributed.nn
import torch.distributed.optim
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from tqdm import tqdm

from configurator import InputError

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Report = Callable[[str], None]
_T = TypeVar("_T")

# A user, Slurm or Kubernetes gives a job its GPUs in these, by number or by id.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "NVIDIA_VISIBLE_DEVICES")
_NAMES_A_GPU = re.compile(r"\d|GPU-|MIG-")
_PR_SET_PDEATHSIG = 1  # the option of Linux's prctl that names the signal to get when the parent process ends

_gathering = False  # this process is in the midst of Ranks.gather


class RankFailed(Exception):
    """Another rank has failed, and has said so in place of what it should have sent."""


def is_gathering() -> bool:
    return _gathering


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")

    def say(self, text: str) -> None:
        if self.rank == 0:
            tqdm.write(text)
            sys.stdout.flush()

    def share(self, count: int) -> range:
        """This rank's part of range(count). Nothing is padded or dropped, so parts can be unequal or empty."""
        return range(self.rank, count, self.size)

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value. Ranks wait for each other only here, so here they all learn of a failure."""
        global _gathering
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _gathering = True
        try:
            dist.all_gather_object(values, value)
        finally:
            _gathering = False
        for failure in values:
            if isinstance(failure, RankFailed):
                raise failure
        return values

    def meet(self) -> None:
        """Call this just before any other collective, in which a rank would wait in vain for one that has failed."""
        self.gather(None)

    def tell_of(self, error: BaseException) -> None:
        """The other ranks raise RankFailed at their next gather, unless they have failed too."""
        failure = RankFailed(f"rank {self.rank} has stopped, with {type(error).__name__}: {error}")
        if self.size > 1:
            print(f"{failure}\nIt waits for the other ranks, so that all can save", file=sys.stderr, flush=True)
        with suppress(RankFailed):
            self.gather(failure)

    def each(self, action: Callable[[], _T], *errors: type[Exception]) -> list[_T]:
        """Run an action on every rank and gather the results. If it fails on one, it raises on all.

        That holds for ValueError, OSError and `errors`. Any other exception ends only its own rank.
        """
        shared_errors: tuple[type[Exception], ...] = (ValueError, OSError, *errors)
        outcome: _T | Exception
        try:
            outcome = action()
        except shared_errors as error:
            outcome = error
        results: list[Any] = self.gather(outcome)
        for result in (outcome, *results):  # this rank's own error first, since only that has a traceback
            if isinstance(result, Exception):
                raise result
        return results

    def first(self, action: Callable[[], _T]) -> _T:
        """Run an action on rank 0, and give all ranks its result or its error."""
        results = self.each(action if self.rank == 0 else lambda: None)
        return cast(_T, results[0])


@contextmanager
def joined(timeout_minutes: float, choice: Device = "auto") -> Iterator[Ranks]:
    """Take a device and join the other ranks. A process group that the caller has made is used, and left open."""
    ranks = Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), _take_device(choice))
    if under_torchrun():
        _die_with_launcher()
    if ranks.size == 1 or dist.is_initialized():
        yield ranks
        return
    on_gpu = ranks.device.type == "cuda"
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(minutes=timeout_minutes))
    try:
        yield ranks
    except BaseException:
        if not on_gpu:  # NCCL's teardown could wait for ranks that are waiting for this one
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _take_device(choice: Device) -> torch.device:
    """This rank's GPU, or else its share of the CPU's cores."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not use_gpu(choice):
        if local_size > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default would leave cores idle
            torch.set_num_threads(cores_each(local_size))
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise InputError(f"--nproc_per_node is {local_size}, but this node has {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and our shapes keep changing
    return device


def use_gpu(choice: Device) -> bool:
    """Whether to run on a GPU. A job that was given one must not spend its allocation on the CPU."""
    if choice == "cpu":
        return False
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        if choice == "cuda":
            raise InputError("--device=cuda, but CUDA_VISIBLE_DEVICES hides every GPU")
        return False

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    fault = (
        f"torch {torch.__version__}, built {build}, can use no GPU. Install a torch for the CUDA version in "
        "nvidia-smi or a newer driver, or pass --device=cpu"
    )
    if choice == "cuda":
        raise InputError(f"--device=cuda, but {fault}")
    for name in _GPU_VARIABLES:
        if _NAMES_A_GPU.match(os.environ.get(name, "")):
            raise InputError(f"{name} gives this job a GPU, but {fault}")
    if shutil.which("nvidia-smi") and os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"warning: this runs on the CPU, since {fault}", flush=True)
    return False


def cores_each(processes: int) -> int:
    """Each process's share of the cores. With more threads than cores, torch's spin, and a step is far slower."""
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # a scheduler may allow fewer cores than the machine has
    else:
        cores = os.cpu_count() or 1
    return max(1, cores // processes)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _die_with_launcher() -> None:
    """A killed torchrun would leave its workers running, and they would keep the run's folder locked."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun serves this store before it starts its workers. If it has died already, connecting fails.
        dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=20))


def sharded_optimizer(kind: type[Optimizer], parameters: Iterable[Any], ranks: int, **options: Any) -> Optimizer:
    if ranks == 1:
        return kind(parameters, **options)
    return ZeroRedundancyOptimizer(parameters, kind, **options)


def idle_backward(policy: nn.Module) -> None:
    """A zero gradient from a one-token pass. Inside DDP, it sums the gradients that the ranks hold."""
    (policy([[0]], [[0]]).sum() * 0).backward()


def data_parallel(decoder: nn.Module, ranks: int) -> nn.Module:
    if ranks == 1:
        return decoder
    policy = DistributedDataParallel(decoder, gradient_as_bucket_view=True)
    # DDP lays its buckets out anew after its first pass. That changes the order of the sums, so it must not happen
    # during a real step, or a resumed run would round differently.
    idle_backward(policy)
    policy.zero_grad()  # or else the gradients would keep the old buckets alive beside the new ones
    idle_backward(policy)
    return policy
