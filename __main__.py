"""The installed command: `bicc-rcc train|eval|compare ...`, or `torchrun ... -m bicc_rcc train ...`."""

import importlib
import sys
from pathlib import Path

_SCRIPTS = ("train", "eval", "compare")
_ROOT = Path(__file__).parent


def main() -> None:
    script = sys.argv[1] if len(sys.argv) > 1 else ""
    if script not in _SCRIPTS:
        print(f"usage: bicc-rcc {'|'.join(_SCRIPTS)} [preset ...] [--name=value ...] [--help]")
        raise SystemExit(0 if script in ("-h", "--help") else 2)
    sys.argv[:2] = [f"bicc-rcc {script}"]
    if (_ROOT / "pyproject.toml").is_file():  # after `pip install -e`, this is the checkout, with its plain imports
        sys.path.insert(0, str(_ROOT))
        importlib.import_module(script).main()
    else:
        importlib.import_module(f"bicc_rcc.{script}").main()


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # -m put the current folder here, where its data.py would hide the one beside a reward
    main()
