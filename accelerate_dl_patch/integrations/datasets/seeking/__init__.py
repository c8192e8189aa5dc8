"""Resuming in the middle of a JSON Lines, Parquet or Arrow file.

The state of a `datasets` source is a shard and a count of rows. To restore it, the library reads the shard from its
top and drops that many rows. Here the state also gets a bookmark: a place in the file, and the count of rows before it.

The library's own code still does all parsing and casting, so the rows are stock's. It is only handed a file that is
already at the bookmark.

    source.py     the step that keeps the bookmark in the state
    bookmark.py   the bookmark
    reading.py    what the formats share: running the library's reader on a file that we have moved
    jsonl.py, parquet.py, arrow.py
"""
