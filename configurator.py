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
from contextlib import contextmanager, suppress
from functools import cache
from itertools import zip_longest
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, NoReturn, cast, get_args, get_origin

_PRESETS = Path(__file__).parent / "config"
BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_NONE = ("auto", "none")  # how an optional setting spells None

Settings = SimpleNamespace  # a script's settings, as in settings.lr


class InputError(ValueError):
    """A fault in the user's flags or files. Its message says all, while any other exception keeps its traceback."""


class _Setting(NamedTuple):
    kind: Any  # its annotation
    comment: str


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


def flag_nodes(module: ast.Module) -> dict[str, ast.AnnAssign]:
    """The statements that declare a script's flags, by name."""
    nodes = {}
    for node in module.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.target.id[0] != "_":
            nodes[node.target.id] = node
    return nodes


@cache
def _flags_in(source: str) -> dict[str, ast.AnnAssign]:
    return flag_nodes(ast.parse(source))


def _declared(script: dict[str, Any]) -> dict[str, _Setting]:
    """The settings of the script whose globals() these are.

    Their types are read from its source, since from Python 3.14 on a module's globals hold no __annotations__.
    """
    path = script["__file__"]
    source = Path(path).read_text(encoding="utf-8")
    lines = source.split("\n")
    settings = {}
    for name, node in _flags_in(source).items():
        annotation = compile(ast.Expression(node.annotation), path, "eval")
        last_line = lines[(node.end_lineno or node.lineno) - 1]
        _, _, comment = last_line.partition("  # ")
        settings[name] = _Setting(eval(annotation, script), comment)
    return settings


def _expand_home(text: str) -> str:
    """A shell leaves the ~ in --flag=~/x alone."""
    parts = [os.path.expanduser(part) if part.startswith("~/") else part for part in text.split(",")]
    return ",".join(parts)


def _convert(name: str, kind: Any, value: Any) -> Any:
    """A flag's text or a preset's literal, as the declared type."""
    text = str(value)
    options = get_args(kind)
    if get_origin(kind) is Literal:
        expected = "one of " + ", ".join(options)
        if text in options:
            return text
    elif type(None) in options:
        if text.lower() in _NONE:
            return None
        return _convert(name, options[0], value)
    elif kind is bool:
        expected = "true or false"
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
    elif kind is str:
        expected = "text"
        if isinstance(value, str):
            return _expand_home(value)
    else:
        expected = "a whole number" if kind is int else "a finite number"
        with suppress(ValueError):
            if math.isfinite(float(text)):
                return kind(text)
    raise InputError(f"--{name} must be {expected}, not {value!r}")


def _unknown(spelled: str, known: Sequence[str]) -> str:
    """The message for a name that is no setting, with the setting that was probably meant."""
    name = spelled.replace("-", "_")
    nearest = [other for other in known if other.endswith(f"_{name}")]  # as --eval_top_p for --top_p
    nearest += difflib.get_close_matches(name, known, n=1)
    if nearest:
        return f"unknown setting --{spelled}; did you mean --{nearest[0]}?"
    return f"unknown setting --{spelled}; --help lists them all"


def _find_preset(name: str) -> Path:
    path = Path(name)
    if not path.is_file() and path.parent in (Path(), Path("config")):
        path = _PRESETS / (path.name.removesuffix(".py") + ".py")
    if not path.is_file():
        shipped = ", ".join(sorted(preset.stem for preset in _PRESETS.glob("*.py")))
        raise InputError(f"{name!r} is not a --flag=value, a preset file, or a preset that ships ({shipped})")
    return path


def read_preset(name: str) -> dict[str, Any]:
    """The assignments in a file. A preset that ships is found from any folder, as config/x.py or as x."""
    path = _find_preset(name)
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
                case ast.Expr(ast.Constant(str())):  # a docstring
                    pass
                case _:
                    raise ValueError
        except ValueError:
            raise InputError(f"{path}:{statement.lineno}: a preset holds only lines like `lr = 1e-6`") from None
    return values


def built_in_task() -> dict[str, Any]:
    """The settings that go with --data=arithmetic."""
    return read_preset(str(_PRESETS / "arithmetic.py"))


def _parser(script: dict[str, Any], settings: dict[str, _Setting]) -> _Parser:
    parser = _Parser(
        description=script["__doc__"],
        usage="%(prog)s [preset ...] [--name=value ...]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("presets", nargs="*", help="files of settings, such as those in config/")
    for name, (kind, comment) in settings.items():
        default = "auto" if script[name] is None else repr(script[name])
        help_text = f"{comment} (default: {default})".replace("%", "%%")  # argparse reads it as a format string
        metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else "X"
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=help_text, metavar=metavar)
    return parser


def _with_bare_flags_true(argv: Sequence[str], settings: dict[str, _Setting]) -> list[str]:
    """A boolean --flag means true, unless a value follows. argparse would take a preset for that value."""
    booleans = {f"--{name}" for name, setting in settings.items() if setting.kind in (bool, bool | None)}
    words = []
    for word, following in zip_longest(argv, argv[1:], fillvalue=""):
        is_bare = word in booleans and following.lower() not in (*BOOLEANS, *_NONE)
        words.append(f"{word}=true" if is_bare else word)
    return words


def parse(script: dict[str, Any], argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The settings that the command line changes."""
    settings = _declared(script)
    words = _with_bare_flags_true(sys.argv[1:] if argv is None else argv, settings)
    arguments, unparsed = _parser(script, settings).parse_known_args(words)
    flags = vars(arguments)
    presets = flags.pop("presets") + unparsed  # argparse leaves unparsed the presets that follow a flag
    for word in presets:
        if word.startswith("-"):
            name, _, _ = word.lstrip("-").partition("=")
            raise InputError(_unknown(name, list(settings)))
    values = {}
    for preset in presets:
        for name, value in read_preset(preset).items():
            if name not in settings:
                raise InputError(f"{preset}: {_unknown(name, list(settings))}")
            values[name] = value
    values |= flags
    return {name: _convert(name, settings[name].kind, value) for name, value in values.items()}


def defaults(script: dict[str, Any]) -> dict[str, Any]:
    return {name: script[name] for name in _declared(script)}


class _Globals:
    """A script's globals as settings.<name>. It holds no copy, so a change to either is a change to both."""

    def __init__(self, script: dict[str, Any]) -> None:
        object.__setattr__(self, "_script", script)
        object.__setattr__(self, "_flags", list(_declared(script)))

    def __getattr__(self, name: str) -> Any:
        if name not in self._script:
            raise AttributeError(f"there is no setting {name!r}")
        return self._script[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._script[name] = value

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """vars(settings) gives the value that each flag has now."""
        return {name: self._script[name] for name in self._flags}


@contextmanager
def applied(script: dict[str, Any], values: dict[str, Any]) -> Iterator[Settings]:
    """Set a script's globals for one run, and yield them as its settings. The defaults return afterwards."""
    before = defaults(script)
    script.update(values)
    try:
        yield cast(Settings, _Globals(script))
    finally:
        script.update(before)


def require(settings: Settings, names: str, holds: Callable[[Any], bool], expected: str) -> None:
    """Refuse the first of these space-separated settings for which `holds` is false. None always passes."""
    for name in names.split():
        value = getattr(settings, name)
        if value is not None and not holds(value):
            raise InputError(f"--{name} must be {expected}, not {value!r}")
