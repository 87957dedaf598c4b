"""This process among those that torchrun started: its device, and what the ranks tell each other.

Under plain `python` there is one rank and no process group, and the same calls work.
"""

import ctypes
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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
from engine.passes import idle_backward

Report = Callable[[str], None]

_T = TypeVar("_T")
_PR_SET_PDEATHSIG = 1  # the option of Linux's prctl that names the signal to get when the parent process ends

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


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
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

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
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    device = _take_device(choice)
    if under_torchrun():
        _die_with_launcher()
    if size == 1 or dist.is_initialized():
        yield Ranks(rank, size, device)
    else:
        with _process_group(device, timeout_minutes):
            yield Ranks(rank, size, device)


def _take_device(choice: Device) -> torch.device:
    """This rank's GPU, or else its share of the CPU's cores."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not use_gpu(choice):
        if local_size > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default would leave cores idle
            torch.set_num_threads(cores_each(local_size))
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise InputError(f"--nproc_per_node is {local_size}, but this node has {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and our shapes keep changing
    return device


@contextmanager
def _process_group(device: torch.device, timeout_minutes: float) -> Iterator[None]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes))
    try:
        yield
    except BaseException:
        if device.type == "cpu":  # NCCL's teardown could wait for ranks that are waiting for this one
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _die_with_launcher() -> None:
    """A killed torchrun would leave its workers running, and they would keep the run's folder locked."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun serves this store before it starts its workers. If it has died already, connecting fails.
        dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=20))


def use_gpu(choice: Device) -> bool:
    """Whether to run on a GPU. If the machine seems to have one that torch cannot use, this says why."""
    if choice == "cpu":
        return False
    if torch.cuda.is_available():
        return True

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    cause = f"torch {torch.__version__} is built {build}"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden:
        cause = f"CUDA_VISIBLE_DEVICES hides them all, and {cause}"
    advice = f"torch can use no GPU: {cause}. Install a torch for the CUDA version in nvidia-smi, or a newer driver"
    if choice == "cuda":
        raise InputError(f"--device=cuda, but {advice}")
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if shutil.which("nvidia-smi") and not hidden and local_rank == 0:
        print(f"warning: this runs on the CPU, since {advice}. --device=cpu silences this", flush=True)
    return False


def cores_each(processes: int) -> int:
    """Each process's share of the cores. With more threads than cores, torch's spin, and a step is far slower."""
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))  # a scheduler may allow fewer cores than the machine has
    else:
        cores = os.cpu_count() or 1
    return max(1, cores // processes)


def sharded_optimizer(kind: type[Optimizer], parameters: Iterable[Any], ranks: int, **options: Any) -> Optimizer:
    if ranks == 1:
        return kind(parameters, **options)
    return ZeroRedundancyOptimizer(parameters, kind, **options)


def data_parallel(decoder: nn.Module, ranks: int) -> nn.Module:
    if ranks == 1:
        return decoder
    policy = DistributedDataParallel(decoder, gradient_as_bucket_view=True)
    # DDP lays its buckets out anew after its first pass. That changes the order of the sums, so it must not happen
    # during a real step, or a resumed run would round differently.
    idle_backward(policy)
    idle_backward(policy)
    return policy
