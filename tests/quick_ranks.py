"""Runs a script on several ranks as torchrun would, but from a process that has imported torch already.

A real launch spends ten seconds on imports. Tests of signals, kills and the launch itself still use torchrun.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ["torch._dynamo", "torch.distributed.optim", "transformers.models.llama.modeling_llama", "pytest"]


@cache
def parsed_trainer():
    """What harness/code.py makes of the trainer's files. Each rank would spend half a second on that."""
    from harness import code

    paths = [ROOT / name for name in (*code._SCORING, *code._TRAINING)]
    sources = [(path.read_bytes(), path.suffix) for path in paths]
    return {source: code._parse(*source, has_flags=False) for source in sources}


def reuse(parsed):
    from harness import code

    parse = code._parse

    def look_up(contents, suffix, has_flags):
        if (contents, suffix) in parsed and not has_flags:
            return parsed[contents, suffix]
        return parse(contents, suffix, has_flags=has_flags)

    code._parse = look_up


def be_rank(argv, variables, log, parsed):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(ROOT)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    reuse(parsed)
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
            its_args = (list(map(str, args)), its_variables, log.name, parsed_trainer())
            processes.append(context.Process(target=be_rank, args=its_args))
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
