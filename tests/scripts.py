"""Run a user's script in this process, which spares it the import of torch."""

import os
import runpy
import sys
from contextlib import ExitStack
from unittest.mock import patch

import bicc
import rollout
import train
import update
from model import Decoder


def run_script(path, *argv):
    """As `python path argv`. What the script replaces in the trainer is put back afterwards."""
    with ExitStack() as stack:
        for namespace in (vars(bicc), vars(rollout), vars(train), vars(update), bicc.OBJECTIVES):
            stack.enter_context(patch.dict(namespace))
        stack.enter_context(patch.object(Decoder, "logits", Decoder.logits))
        stack.enter_context(patch.object(sys, "argv", [str(path), *argv]))
        runpy.run_path(os.path.abspath(path), run_name="__main__")
