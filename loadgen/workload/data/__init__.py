"""Read traces, data sets and prompt files as a stream of requests.

A file passes through three steps, and `file.py` joins them:

1. `formats.py` and `table.py` turn its bytes into entries, such as the objects of a JSONL file.
2. `rows.py` turns each entry into a `Row`, with the help of `columns.py`, `chat.py` and `times.py`.
3. `source.py` turns each row into a request that fits the server's context window.

To support a new kind of file, add a reader to `formats.py`. For a new kind of row, add one to `rows.ROW_FORMATS`.
"""
