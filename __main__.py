"""The installed command: `bicc-rcc train|eval|compare ...`, or `torchrun ... -m bicc_rcc train ...`."""

import importlib
import sys
from pathlib import Path

_SCRIPTS = ("train", "eval", "compare")


def main() -> None:
    script = sys.argv[1] if len(sys.argv) > 1 else ""
    if script not in _SCRIPTS:
        print(f"usage: bicc-rcc {'|'.join(_SCRIPTS)} [preset ...] [--name=value ...] [--help]")
        raise SystemExit(0 if script in ("-h", "--help") else 2)
    # The scripts import their siblings by bare names, which must win over a model.py in the user's folder.
    sys.path.insert(0, str(Path(__file__).parent))
    sys.argv[:2] = [f"bicc-rcc {script}"]
    importlib.import_module(script).main()


if __name__ == "__main__":
    main()
