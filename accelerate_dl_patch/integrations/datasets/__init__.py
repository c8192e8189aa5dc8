"""Streams of the `datasets` library.

A stream is a tree of steps: sources at the leaves, and `map`, `shuffle` and the like above them. Each step has a part
in the stream's state. Some parts are incomplete and some are slow to restore, so the patch swaps those steps for
subclasses that yield the same rows.

    kind.py       the `StreamKind`
    library.py    what `prepare` asks
    streams.py    finding the streams in a dataset
    pipeline.py   which steps are swapped, and loading a state
    running.py    the tree that one pass really runs
    states.py     a state as a checkpoint keeps it
    edits/        carrying a state over to an edited pipeline
    errors/       naming bad samples, and leaving them out
    entries.py    the files of a source
    tree.py       walking and copying the tree
    shuffle.py    a shuffle buffer that keeps its content in the state
    rebatch.py    a miscount in the state of the step that cuts tables
    seeking/      a source that resumes in the middle of a file
    seeds.py      giving an unseeded stream the order of an earlier run
    files.py      reading only some of a stream's files
    tables.py     the script's calls of `shard` and `shuffle`, and the row order of a map-style dataset

The folders, `files.py`, `pipeline.py`, `rebatch.py`, `running.py` and `shuffle.py` import `datasets`, so the others
import them only once a stream has been found. It has no public interface for any of this, so its private names are used
here, and nowhere else.
"""
