"""Rows and their line numbers from JSON, CSV, parquet or Arrow files, on disk or on the Hugging Face hub."""

import csv
import glob
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from configurator import InputError
from pretrained.hub import hub_errors, split_revision

# The commit of each data set on the hub, by "owner/repo" or "owner/repo@revision". A download adds its own, and one
# that is there beforehand is read in place of its branch or tag.
Commits = dict[str, str]
_Rows = Iterator[tuple[int, dict[str, Any]]]

MAX_CHARS = 100_000  # of one prompt or one answer
_MAX_MB = {".jsonl": 500, ".ndjson": 500, ".json": 500, ".csv": 500, ".tsv": 500, ".parquet": 2000, ".arrow": 2000}
_MAX_PARQUET_ROWS = 5_000_000
_BATCH_ROWS = 256  # of parquet that become Python objects at once
_HEADER_LINES = 30  # how far down a table's header may be
# A revision holds no slash, unless that is written %2F or the revision is one of the hub's own refs.
_HUB_FILE = re.compile(r"hf://(?:datasets/)?+(?P<repo>[^/@]+/[^/@]+(?:@(?:refs/(?:convert|pr)/)?+[^/]+)?)/(?P<file>.+)")
# In a folder: hidden files, and the metadata and caches of the `datasets` library.
_NOT_ROWS = re.compile(r"(^|/)(\.|__|cache-\w+\.arrow$|(state|dataset_(infos?|dict))\.json$)")
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing|mini)?|(?:held|hold).?out)"
    r"|(?P<dev>dev|e?val(?:id|u)?(?:ation)?))(?:s|set|data)?(?![a-z])"
)
_TURN = r"""\s*\{(\s*"(from|value|role|content)"\s*:\s*"(\\.|[^"\\])*+"\s*,?){2}\s*\}"""  # a chat message in JSON
_ROW_START = re.compile(r"[^\s,\ufeff]")  # JSON files joined with `cat` have a BOM in the middle

# One item of a list that was written as text: a quoted string or a number.
_ITEM = re.compile(
    r"""(?P<quote>["'])(?P<text>(?:\\.|(?!(?P=quote))[^\\])*+)(?P=quote)|-?\d[\d.]*+(?:e[-+]?\d+)?+""", re.S
)
_LIST = re.compile(rf"\s*+\[(?:\s*+(?:{_ITEM.pattern})\s*+,?)+\]\s*", re.S)
# Only these escapes are undone, since a hand-written \frac does not start with a form feed.
_ESCAPE = re.compile(r"""\\(?P<character>[\\"'/])|\\u(?P<code>[0-9a-f]{4})""")

# What a spreadsheet does to a value on saving. The original cannot be told from the file.
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAMAGE = {
    r"-?\d\.\d{4,5}E\+[1-9]\d": "looks rounded by a spreadsheet; format the column as text and write every digit",
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": "looks like a fraction that a spreadsheet made a date; format the column as text",
    r"#(NAME\?|VALUE!|REF!|NUM!|DIV/0!|N/A)": "is a spreadsheet's error value",
}
_DECIMAL_COMMA = {r"-?[\d.]*\d,\d+": "may have a decimal comma; write 1.5 for a decimal, 1500, or '1, 5' for a list"}


class TableCell(str):
    """The tidied text of a CSV or TSV cell, with what else matters if it is a gold."""

    written: str  # with its own line ends and the white space around it, which may be the start of a LaTeX command
    doubt: str  # why it cannot serve as a gold, or ""


class _WrittenFloat(float):
    """A JSON number whose str() has the digits as written, which a float alone may round."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_JSON = json.JSONDecoder(parse_float=_WrittenFloat, strict=False)


def find_files(spec: str, split: str, report: Callable[[str], None]) -> dict[str, str]:
    """The files to read, each under the text that goes before its line numbers."""
    root = os.path.expanduser(spec)
    matches = [root] if os.path.exists(root) else glob.glob(root, recursive=True)
    if not matches or os.path.isfile(root):
        return {"": spec}
    while not os.path.isdir(root or "."):  # up to the folder that a glob starts in
        root = os.path.dirname(root)
    paths = [path for match in map(Path, matches) for path in (match, *match.rglob("*"))]
    names = {path.relative_to(root).as_posix() for path in paths if path.is_file()}
    names = {name for name in names if _format(name) in _MAX_MB and not _NOT_ROWS.search(name)}
    return {f"{name}:": os.path.join(root, name) for name in _choose_files(spec, names, split, report)}


def local_path(spec: str, commits: Commits) -> Path:
    """Where a file is on this machine. One from the hub is downloaded."""
    path = _download(spec, commits) if spec.startswith("hf://") else Path(spec).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{spec}: no such file")
    return path


def _choose_files(spec: str, names: set[str], split: str, report: Callable[[str], None]) -> list[str]:
    """The files of the one split that suits `split` best, in the order to read them."""
    by_split: dict[str, list[str]] = {}
    for name in sorted(names):
        by_split.setdefault(_split_of(name), []).append(name)
    preferred = ("train", "") if split == "train" else ("test", "dev", "", "train")
    present = [kind for kind in preferred if kind in by_split]
    if not present:
        cause = "only files of a test or validation split; to train on one, name it" if names else "no data files"
        raise InputError(f"{spec}: found {cause}")
    chosen = by_split[present[0]]

    if others := names - set(chosen):
        report(f"{spec}: left out {len(others):,} file(s) of other splits, such as {min(others)}")
    are_shards = len({re.sub(r"\d+", "", Path(name).name) for name in chosen}) == 1
    if not are_shards:
        report(f"{spec}: read {len(chosen):,} files as one set: {first_few(chosen)}")
    # Padding puts 2.json before 10.json.
    return sorted(chosen, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), Path(name).name))


def _split_of(name: str) -> str:
    """The last split word in a path, or "". A test word in the file's own name, or a folder called test, overrules."""
    path = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()  # mathTest has the word test in it
    *folders, file = path.split("/")
    if "test" in folders or any(word["test"] for word in _SPLIT.finditer(file)):
        return "test"
    splits = [str(word.lastgroup) for word in _SPLIT.finditer(path)]
    return splits[-1] if splits else ""


def read_rows(spec: str, header_names: Collection[str], report: Callable[[str], None], commits: Commits) -> _Rows:
    """Yield (line, row) from a path or `hf://owner/repo/file`. Parquet has no lines, so its rows count from 1.

    The header of a CSV or TSV file is the line that holds most of the lower-case `header_names`.
    """
    suffix = _format(spec)
    if suffix not in _MAX_MB:
        raise InputError(f"{spec}: expected a path or hf://owner/repo/file that ends in one of {', '.join(_MAX_MB)}")
    path = local_path(spec, commits)
    _check_size(spec, path.stat().st_size)

    if suffix in (".parquet", ".arrow"):
        return _arrow_rows(spec, path)
    text = _read_text(spec, path)
    if not text or text.isspace():
        raise InputError(f"{spec}: the file is empty")
    if suffix in (".csv", ".tsv"):
        return _table_rows(spec, text, header_names, report)
    return _json_rows(spec, _with_newlines(text))


def first_few(names: list[str], count: int = 6) -> str:
    """The start of a list of files or lines, for a message."""
    return ", ".join(names[:count]) + (", ..." if len(names) > count else "")


def layout_advice(place: str) -> str:
    """A sentence for a message, on how this file must hold its rows. `place` may end with a line number."""
    if re.search(r"\.(nd)?jsonl?(\.gz)?(:\d+)?$", place, re.I):
        return "A JSON file needs a row on each line, or one list of rows with no object around it"
    return "A CSV or TSV file needs a header that names its columns, such as question and answer"


def _format(spec: str) -> str:
    return Path(spec.lower().removesuffix(".gz")).suffix


def _check_size(spec: str, size: int) -> None:
    limit = _MAX_MB[_format(spec)]
    if size > limit * 10**6:
        raise InputError(f"{spec}: {size / 1e6:,.0f} MB is over the limit of {limit:,} MB for this format")


def _read_text(spec: str, path: Path) -> str:
    limit = _MAX_MB[_format(spec)]
    try:
        with gzip.open(path) if spec.lower().endswith(".gz") else open(path, "rb") as file:
            raw = file.read(limit * 10**6 + 1)
        if len(raw) > limit * 10**6:
            raise InputError(f"{spec}: unpacked, it is over the limit of {limit:,} MB for this format")
        return raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a BOM
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{spec}: not a readable gzip file: {error}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{spec}:{line}: not valid UTF-8 (Windows-1252?); save the file as UTF-8") from None


def _download(spec: str, commits: Commits) -> Path:
    """The file in the hub's cache."""
    import huggingface_hub as hub  # slow to import, and local files do not need it

    address = _HUB_FILE.fullmatch(spec)
    if not address:
        raise InputError(f"{spec}: write a hub file as hf://owner/repo/path.ext or hf://owner/repo@revision/path.ext")
    named = unquote(address["repo"])
    filename = address["file"]
    repo, revision = split_revision(named)
    revision = commits.get(named, revision)
    size = None
    with suppress(Exception):  # the download below names any fault, or serves the file from the cache
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, filename, repo_type="dataset", revision=revision)).size
    _check_size(spec, size or 0)
    with hub_errors(spec):
        path = hub.hf_hub_download(repo, filename, repo_type="dataset", revision=revision)
    commits[named] = Path(path).parents[filename.count("/")].name  # the cache keeps a file in snapshots/COMMIT
    return Path(path)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_rows(spec: str, text: str) -> _Rows:
    """Read objects one by one, so that each has a line number, whether they stand alone or in a list."""
    opening = re.match(rf"\s*\[(?!{_TURN})", text)  # a list of turns is one row, and not a list of rows
    in_list = opening is not None
    position = opening.end() if opening else 0
    line = 1
    counted = 0  # the position up to which `line` has counted line ends
    while start := _ROW_START.search(text, position):
        position = start.start()
        line += text.count("\n", counted, position)
        counted = position
        if in_list and text[position] == "]":
            in_list = False
            position += 1
            continue
        try:
            row, position = _JSON.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise InputError(f"{spec}:{line}: not valid JSON: {cause}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{spec}:{line}: a number is too long, or the nesting too deep") from None
        if isinstance(row, list) and len(row) > 1 and isinstance(row[-1], dict):  # turns, the last with the gold
            row = row[-1] | {"prompt": row[:-1]}
        if not isinstance(row, dict):
            raise InputError(f"{spec}:{line}: expected an object {{...}}, found {str(row)[:40]!r}")
        yield line, row
    if in_list:
        raise InputError(f"{spec}:{line}: the list is not closed after this row; is the file cut short?")


def _find_header(spec: str, lines: list[str], names: Collection[str]) -> tuple[int, str]:
    """Return the header's index and the delimiter. csv.Sniffer is no help: LaTeX is full of commas."""

    def fit(choice: tuple[int, str]) -> tuple[int, bool, bool]:
        index, delimiter = choice
        cells = next(csv.reader([lines[index]], delimiter=delimiter), [])
        filled = [cell.strip().lower() for cell in cells if cell.strip()]
        known = {cell for cell in filled if cell in names}
        return len(known), len(filled) > 1, bool(filled)  # a title that is a known name has just one cell

    delimiters = "\t,;|" if _format(spec) == ".tsv" else ",;\t|"
    return max(itertools.product(range(len(lines)), delimiters), key=fit)


def _table_rows(spec: str, text: str, names: Collection[str], report: Callable[[str], None]) -> _Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text, newline="")
    head = list(itertools.islice(lines, _HEADER_LINES))
    start, delimiter = _find_header(spec, head, names)
    if any(re.search(r"\w", above) for above in head[:start]):
        report(f"{spec}: the header is on line {start + 1}; skipped the text above it")
    # Semicolons come from locales with a decimal comma. Tabs may too, unless some cell has a decimal point.
    decimal_commas = delimiter == ";" or (delimiter == "\t" and not re.search(r"[\t\r\n]-?\d+\.\d+(?![^\t\r\n])", text))
    damage = _DAMAGE | _DECIMAL_COMMA if decimal_commas else _DAMAGE
    doubts = {re.compile(pattern): why for pattern, why in damage.items()}
    # Without `strict`, a stray quote would swallow the rows after it.
    reader = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    width = 0  # the header's cells up to its last name
    while True:
        line = start + reader.line_num + 1
        try:
            cells = [_table_cell(written, doubts) for written in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f'{spec}:{line}: bad quoting ({error}); inside a quoted cell, write " as ""') from None
        if not header:
            header = cells
            if twice := [name for name in header if name.lower() in names and header.count(name) > 1]:
                raise InputError(f"{spec}:{line}: two columns are named {twice[0]!r}")
            width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        elif cells == header:
            report(f"{spec}:{line}: skipped a repeat of the header")
        elif any(cells[width:]):
            advice = f"quote cells that hold {delimiter!r}. {layout_advice(spec)}"
            raise InputError(f"{spec}:{line}: more cells than the header has; {advice}")
        elif any(cells):
            pairs = itertools.zip_longest(header, cells, fillvalue="")
            yield line, {name: cell for name, cell in pairs if name}


def _table_cell(written: str, doubts: dict[re.Pattern[str], str]) -> str:
    text = _with_newlines(written).strip()
    doubt = next((why for pattern, why in doubts.items() if pattern.fullmatch(text)), "")
    if text == written and not doubt:
        return text
    cell = TableCell(text)
    cell.written = written
    cell.doubt = doubt
    return cell


def _arrow_rows(spec: str, path: Path) -> _Rows:
    kind = _format(spec)[1:]
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InputError(f"{spec}: reading {kind} needs pyarrow: pip install pyarrow") from None
    try:
        if kind == "parquet":  # small batches and a read buffer keep memory flat even if the file is one huge row group
            file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            if (count := file.metadata.num_rows) > _MAX_PARQUET_ROWS:  # the file's size says little of its rows
                raise InputError(f"{spec}: {count:,} rows are over the limit of {_MAX_PARQUET_ROWS:,}")
            schema = file.schema_arrow
            batches = file.iter_batches(_BATCH_ROWS, use_threads=False)
        else:
            batches = pa.ipc.open_stream(pa.memory_map(str(path)))
            schema = batches.schema
        if pa.float32() in schema.types:  # widen by way of text, or 0.1 becomes 0.10000000149
            as_text, as_double = (
                pa.schema(column.with_type(wider) if column.type == pa.float32() else column for column in schema)
                for wider in (pa.string(), pa.float64())
            )
            batches = (batch.cast(as_text).cast(as_double) for batch in batches)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from enumerate(rows, 1)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{spec}: not a readable {kind} file: {error}") from None


# Cells as pandas and numpy write them


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN, which is the only value that differs from itself."""
    return value is None or value != value


def parse_list(value: Any) -> Any:
    """A list that JSON, pandas or numpy wrote as text becomes a list of texts. Anything else stays as it is."""
    if not isinstance(value, str) or len(value) > MAX_CHARS or not _LIST.fullmatch(value):
        return value
    return [_ESCAPE.sub(_unescape, item["text"]) if item["quote"] else item[0] for item in _ITEM.finditer(value)]


def _unescape(escape: re.Match[str]) -> str:
    return escape["character"] or chr(int(escape["code"], 16))
