"""A script's annotated globals become its flags, and the comment beside each becomes its help.

    python train.py config/gsm8k.py --lr=3e-6

applies the presets in order, then the flags. A preset is assignments of literals: it is parsed, never run.
"""

import argparse
import ast
import difflib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

_PRESETS = Path(__file__).parent / "config"
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class InputError(ValueError):
    """A fault in the user's flags or files. Its message says all, while any other exception keeps its traceback."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End the program with the message alone, for errors that are the user's to fix."""
    try:
        yield
    except kinds as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _declared(script: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """The type and help of each setting in a script's globals()."""
    source = Path(script["__file__"]).read_text(encoding="utf-8")
    lines, settings = source.split("\n"), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.target.id[0] != "_":
            comment = lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]
            settings[node.target.id] = script["__annotations__"][node.target.id], comment
    return settings


def _convert(name: str, kind: Any, value: Any) -> Any:
    """A flag's text or a preset's literal, as the declared type. An optional setting spells None `auto`."""
    text, options = str(value), get_args(kind)
    if get_origin(kind) is Literal:
        expected = "one of " + ", ".join(options)
        if text in options:
            return text
    elif type(None) in options:
        return None if text.lower() in ("auto", "none") else _convert(name, options[0], value)
    elif kind is bool:
        expected = "true or false"
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
    elif kind is str:
        expected = "text"
        if isinstance(value, str):  # a shell leaves the ~ in --flag=~/x alone
            return ",".join(os.path.expanduser(part) if part.startswith("~/") else part for part in value.split(","))
    else:
        expected = "a whole number" if kind is int else "a finite number"
        try:
            if math.isfinite(float(text)):
                return kind(text)
        except ValueError:
            pass
    raise InputError(f"--{name} must be {expected}, not {value!r}")


def _unknown(name: str, known: Sequence[str]) -> str:
    name, spelled = name.replace("-", "_"), name
    nearest = [other for other in known if other.endswith(f"_{name}")] or difflib.get_close_matches(name, known, n=1)
    return f"unknown setting --{spelled}; " + (f"did you mean --{nearest[0]}?" if nearest else "--help lists them all")


def read_preset(name: str) -> dict[str, Any]:
    """The assignments in a file. A preset that ships is found from any folder, as config/x.py or as x."""
    path = Path(name)
    if not path.is_file() and path.parent in (Path(), Path("config")):
        path = _PRESETS / (path.name.removesuffix(".py") + ".py")
    if not path.is_file():
        shipped = ", ".join(sorted(preset.stem for preset in _PRESETS.glob("*.py")))
        raise InputError(f"{name!r} is not a --flag=value, a preset file, or a preset that ships ({shipped})")
    try:
        statements = ast.parse(path.read_bytes()).body
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from None
    values = {}
    for statement in statements:
        try:
            match statement:
                case ast.Assign([ast.Name(key)], value) | ast.AnnAssign(ast.Name(key), _, ast.expr() as value):
                    values[key] = ast.literal_eval(value)
                case ast.Expr(ast.Constant(str())):
                    pass
                case _:
                    raise ValueError
        except ValueError:
            raise InputError(f"{path}:{statement.lineno}: a preset holds only lines like `lr = 1e-6`") from None
    return values


def built_in_task() -> dict[str, Any]:
    """The settings that go with --data=arithmetic."""
    return read_preset(str(_PRESETS / "arithmetic.py"))


def parse(script: dict[str, Any], argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The settings that the command line changes."""
    settings = _declared(script)
    parser = _Parser(
        description=script["__doc__"], allow_abbrev=False, usage="%(prog)s [preset ...] [--name=value ...]"
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("presets", nargs="*", help="files of settings, such as those in config/")
    for name, (kind, comment) in settings.items():
        default = "auto" if script[name] is None else repr(script[name])
        parser.add_argument(
            f"--{name}",
            default=argparse.SUPPRESS,
            help=f"{comment} (default: {default})".replace("%", "%%"),
            metavar="|".join(get_args(kind)) if get_origin(kind) is Literal else "X",
            nargs="?" if kind is bool else None,
            const="true" if kind is bool else None,
        )
    args, rest = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
    flags, values = vars(args), {}
    presets = flags.pop("presets") + rest
    for word in presets:
        if word.startswith("-"):
            raise InputError(_unknown(word.lstrip("-").partition("=")[0], list(settings)))
    for preset in presets:
        for name, value in read_preset(preset).items():
            if name not in settings:
                raise InputError(f"{preset}: {_unknown(name, list(settings))}")
            values[name] = value
    return {name: _convert(name, settings[name][0], value) for name, value in (values | flags).items()}


@contextmanager
def applied(script: dict[str, Any], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Set a script's globals for one run, and yield all its settings. The defaults return afterwards."""
    defaults = {name: script[name] for name in _declared(script)}
    script.update(values)
    try:
        yield defaults | values
    finally:
        script.update(defaults)


def require(settings: dict[str, Any], names: str, holds: Callable[[Any], bool], expected: str) -> None:
    for name in names.split():
        if settings[name] is not None and not holds(settings[name]):
            raise InputError(f"--{name} must be {expected}, not {settings[name]!r}")
