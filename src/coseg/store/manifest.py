"""The manifest: a Parquet table of all input images."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from coseg.core.structures import ImageRecord
from coseg.errors import DamagedFileError
from coseg.io import files
from coseg.store.shards import deserialise_image_record, serialise_image_record

MANIFEST_SCHEMA = pa.schema(
    [
        ("path", pa.string()),
        ("digest", pa.string()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("group", pa.string()),
        ("stem", pa.string()),
        ("problem", pa.string()),
    ]
)


def save_manifest(path: Path, images: Sequence[ImageRecord]) -> None:
    # Through JSON, since building a table from Python values would import pandas.
    lines = "\n".join(json.dumps(_quote_strings(serialise_image_record(image))) for image in images)
    options = pyarrow.json.ParseOptions(explicit_schema=MANIFEST_SCHEMA)
    table = pyarrow.json.read_json(io.BytesIO(lines.encode()), parse_options=options)
    with files.replace_atomically(path) as partial:
        pyarrow.parquet.write_table(
            table.replace_schema_metadata({"schema": str(files.SCHEMA_VERSION)}), partial
        )


def load_manifest(path: Path) -> list[ImageRecord]:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except OSError, pa.ArrowInvalid:
        raise DamagedFileError(path) from None
    files.check_schema(int(table.schema.metadata[b"schema"]), path)
    return [deserialise_image_record(_unquote_strings(row)) for row in table.to_pylist()]


def _quote_strings(row: Mapping[str, Any]) -> dict[str, Any]:
    """Percent-encode the text in `row`, since Parquet strings are UTF-8 and file names need not be."""
    return {
        column: quote(value, errors="surrogateescape") if isinstance(value, str) else value
        for column, value in row.items()
    }


def _unquote_strings(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        column: unquote(value, errors="surrogateescape") if isinstance(value, str) else value
        for column, value in row.items()
    }
