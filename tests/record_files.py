"""Writes records in each file format, and reads them back as a run would."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from jaxmp.data.conversation import Conversation
from jaxmp.data.documents import Documents
from jaxmp.data.records import Reading
from jaxmp.data.sources import find_sources


def as_table(rows, **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    writer.writerows([json.dumps(x) if isinstance(x, list) else x for x in row] for row in rows)
    return text.getvalue()


def as_parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def encoded(records, suffix):
    """Records that lack a column get a null, or an empty cell."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if suffix == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in records).encode()
    if suffix == "json":
        return json.dumps(records, indent=2, ensure_ascii=False).encode()
    if suffix == "parquet":
        columns = {key: [record.get(key) for record in records] for key in keys}
        return as_parquet(pa.table(columns), row_group_size=2)
    rows = [keys, *([record.get(key) for key in keys] for record in records)]
    return as_table(rows, delimiter={"csv": ",", "tsv": "\t"}[suffix]).encode()


def read(path, content=None, **reading):
    """Returns each sequence's text or each conversation, and the remarks."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    documents = Documents(find_sources([path]), Reading(**reading), int)
    found, text = [], ""
    for item in documents:
        if isinstance(item, Conversation):
            found.append(item)
        elif item.ends_sequence:
            found.append(text + item.text)
            text = ""
        else:
            text += item.text
    return found, documents.remarks()
