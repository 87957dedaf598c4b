"""Rows and their line numbers from a JSONL, JSON, CSV, TSV or parquet file, on disk or on the Hugging Face hub."""

import csv
import io
import itertools
import json
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_Rows = Iterator[tuple[int, dict[str, Any]]]

_MAX_MB = {".jsonl": 500, ".ndjson": 500, ".json": 500, ".csv": 500, ".tsv": 500, ".parquet": 2000}
_MAX_PARQUET_ROWS = 5_000_000
_HEADER_LINES = 30  # how far down a table's header may be

# What a spreadsheet does to a value on saving. The original cannot be told from the file.
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAMAGE = {
    r"-?\d\.\d{4,5}E\+[1-9]\d": "looks rounded by a spreadsheet; format the column as text and write every digit",
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": "looks like a fraction that a spreadsheet made a date; format the column as text",
    r"#(NAME\?|VALUE!|REF!|NUM!|DIV/0!|N/A)": "is a spreadsheet's error value",
}
_DECIMAL_COMMA = {r"-?[\d.]*\d,\d+": "may have a decimal comma; write 1.5 for a decimal, 1500, or '1, 5' for a list"}


class DoubtfulCell(str):
    """A table cell that must not serve as a gold answer, for the reason in `why`. Harmless in other columns."""

    why: str


class _WrittenFloat(float):
    """A JSON number whose str() has the digits as written, which a float alone may round."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_JSON = json.JSONDecoder(parse_float=_WrittenFloat, strict=False)


def read_rows(spec: str, header_names: Collection[str], report: Callable[[str], None]) -> _Rows:
    """Yield (line, row) from a path or `hf://owner/repo/file`. Parquet has no lines, so its rows count from 1.

    The header of a CSV or TSV file is the line that holds most of the lower-case `header_names`.
    """
    suffix = Path(spec).suffix.lower()
    if suffix not in _MAX_MB:
        raise ValueError(f"{spec}: expected a path or hf://owner/repo/file that ends in one of {', '.join(_MAX_MB)}")
    path = _download(spec) if spec.startswith("hf://") else Path(spec).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{spec}: no such file")
    _check_size(spec, path.stat().st_size)
    if suffix == ".parquet":
        return _parquet_rows(spec, path)
    text = _decode(spec, path.read_bytes())
    if not text or text.isspace():
        raise ValueError(f"{spec}: the file is empty")
    return _table_rows(spec, text, header_names, report) if suffix in (".csv", ".tsv") else _json_rows(spec, text)


def _check_size(spec: str, size: int) -> None:
    limit = _MAX_MB[Path(spec).suffix.lower()]
    if size > limit * 10**6:
        raise ValueError(f"{spec}: {size / 1e6:,.0f} MB is over the limit of {limit:,} MB for this format")


def _download(spec: str) -> Path:
    import huggingface_hub as hub  # slow to import, and local files do not need it
    from huggingface_hub import errors

    parts = spec.removeprefix("hf://").removeprefix("datasets/").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise ValueError(f"{spec}: write a hub file as hf://owner/repo/path/in/repo.ext")
    repo, filename = "/".join(parts[:2]), parts[2]
    size, offline = 0, False
    try:
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, filename, repo_type="dataset"), timeout=30).size or 0
    except Exception as error:
        # If the hub answered, the download below names the fault. If not, try the cache without a wait for retries.
        offline = not isinstance(error, errors.HfHubHTTPError | ValueError)
    _check_size(spec, size)
    causes = {
        errors.LocalEntryNotFoundError: OSError(
            f"{spec}: cannot reach the hub, and the file is not cached; pass a local copy's path"
        ),
        errors.EntryNotFoundError: FileNotFoundError(f"{spec}: the data set {repo} has no file {filename}"),
        errors.RepositoryNotFoundError: FileNotFoundError(
            f"{spec}: no data set {repo} on the hub; if private or gated, set HF_TOKEN"
        ),
    }
    with _hub_errors(causes, f"{spec}: the download failed"):
        return Path(hub.hf_hub_download(repo, filename, repo_type="dataset", local_files_only=offline))


@contextmanager
def _hub_errors(causes: Mapping[Any, Exception], otherwise: str) -> Iterator[None]:
    """Raise our error for the first class in `causes` that the hub client's error belongs to."""
    try:
        yield
    except Exception as error:  # the HTTP client's errors share no base class with OSError
        ours = (cause for kind, cause in causes.items() if isinstance(error, kind))
        raise next(ours, OSError(f"{otherwise}: {_first_line(error.__cause__ or error)}")) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _decode(spec: str, raw: bytes) -> str:
    encoding = json.detect_encoding(raw)  # UTF-8, -16 or -32, with or without a BOM
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{spec}:{line}: not valid UTF-8 (Windows-1252?); save the file as UTF-8") from None


def _json_rows(spec: str, text: str) -> _Rows:
    """Read objects one by one, so that each has a line number, whether they stand alone or in a list."""
    opening = re.match(r"\s*\[", text)
    gap = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have a BOM in the middle
    at, counted, line = opening.end() if opening else 0, 0, 1
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if opening and text[at] == "]":
            opening, at = None, at + 1
            continue
        try:
            row, at = _JSON.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{spec}:{line}: not valid JSON: {cause}") from None
        except (ValueError, RecursionError):
            raise ValueError(f"{spec}:{line}: a number is too long, or the nesting too deep") from None
        if not isinstance(row, dict):
            raise ValueError(f"{spec}:{line}: expected an object {{...}}, found {str(row)[:40]!r}")
        yield line, row
    if opening:
        raise ValueError(f"{spec}:{line}: the list is not closed after this row; is the file cut short?")


def _find_header(spec: str, lines: list[str], names: Collection[str]) -> tuple[int, str]:
    """Return the header's index and the delimiter. csv.Sniffer is no help: LaTeX is full of commas."""

    def fit(choice: tuple[int, str]) -> tuple[int, int]:
        cells = [cell.strip().lower() for cell in next(csv.reader([lines[choice[0]]], delimiter=choice[1]), [])]
        known = len({cell for cell in cells if cell in names})
        return known, min(2, sum(map(bool, cells)))  # a title that is a known name has just one cell

    delimiters = "\t,;|" if spec.lower().endswith(".tsv") else ",;\t|"
    return max(itertools.product(range(len(lines)), delimiters), key=fit)


def _table_rows(spec: str, text: str, names: Collection[str], report: Callable[[str], None]) -> _Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    head = list(itertools.islice(lines, _HEADER_LINES))
    start, delimiter = _find_header(spec, head, names)
    if any(re.search(r"\w", above) for above in head[:start]):
        report(f"{spec}: the header is on line {start + 1}; skipped the text above it")
    # Semicolons come from locales with a decimal comma. Tabs may too, unless some cell has a decimal point.
    local = delimiter == ";" or (delimiter == "\t" and not re.search(r"(?m)(^|\t)-?\d+\.\d+($|\t)", text))
    damage = _DAMAGE | (_DECIMAL_COMMA if local else {})
    doubts = {re.compile(pattern): why for pattern, why in damage.items()}
    # Without `strict`, a stray quote would swallow the rows after it.
    reader = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    while True:
        line = start + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f'{spec}:{line}: bad quoting ({error}); inside a quoted cell, write " as ""') from None
        if not header:
            header = cells
            if twice := [name for name in header if name.lower() in names and header.count(name) > 1]:
                raise ValueError(f"{spec}:{line}: two columns are named {twice[0]!r}")
        elif cells == header:
            report(f"{spec}:{line}: skipped a repeat of the header")
        elif any(cells[max((i + 1 for i, name in enumerate(header) if name), default=0) :]):
            raise ValueError(f"{spec}:{line}: more cells than the header has; quote cells that hold {delimiter!r}")
        elif any(cells):
            pairs = itertools.zip_longest(header, cells, fillvalue="")
            yield line, {name: _mark(cell, doubts) for name, cell in pairs if name}


def _mark(cell: str, doubts: dict[re.Pattern[str], str]) -> str:
    for pattern, why in doubts.items():
        if pattern.fullmatch(cell):
            cell = DoubtfulCell(cell)
            cell.why = why
    return cell


def _parquet_rows(spec: str, path: Path) -> _Rows:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ValueError(f"{spec}: reading parquet needs pyarrow: pip install pyarrow") from None
    try:
        # Small batches and a read buffer keep memory flat even if the file is one huge row group.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if (count := file.metadata.num_rows) > _MAX_PARQUET_ROWS:
                raise ValueError(f"{spec}: {count:,} rows are over the limit of {_MAX_PARQUET_ROWS:,}")
            batches = file.iter_batches(batch_size=256, use_threads=False)
            if pa.float32() in file.schema_arrow.types:  # widen by way of text, or 0.1 becomes 0.10000000149
                for kind in (pa.string(), pa.float64()):
                    wider = pa.schema(f.with_type(kind) if f.type == pa.float32() else f for f in file.schema_arrow)
                    batches = map(operator.methodcaller("cast", wider), batches)
            yield from enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{spec}: not a readable parquet file: {_first_line(error)}") from None
