"""Runs a script on several ranks as torchrun would, but from a process that has imported torch already.

A real launch spends ten seconds on imports. Tests of signals, kills and the launch itself still use torchrun.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ["torch._dynamo", "torch.distributed.optim", "transformers.models.llama.modeling_llama", "pytest"]


def be_rank(argv, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(ROOT)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    runpy.run_path(argv[0], run_name="__main__")


def on_ranks(ranks, *args, fails=False, **variables):
    """What the ranks printed. If one fails, the others are killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    variables |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}

    with tempfile.NamedTemporaryFile("r") as log:
        processes = []
        for rank in range(ranks):
            its_variables = os.environ | variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(context.Process(target=be_rank, args=(list(map(str, args)), its_variables, log.name)))
            processes[-1].start()
        running = processes
        while running and not any(process.exitcode for process in processes):
            if not wait([process.sentinel for process in running], timeout=300):
                break
            running = [process for process in running if process.is_alive()]
        for process in running:
            process.kill()
            process.join()
        printed = log.read()
    assert any(process.exitcode for process in processes) == fails, printed
    return printed
