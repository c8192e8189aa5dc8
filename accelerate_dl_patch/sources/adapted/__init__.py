"""Loaders of other libraries.

Such a loader splits, batches and prefetches its data in ways of its own, which rebuilding it would lose. So it is
iterated as it is, and an adapter tells the patch how to save and restore it.

    adapter.py     `LoaderAdapter`, the public protocol, and the table of adapters
    resizable.py   what an adapter adds to resume on other ranks or workers
    source.py      an adapter as a `Source`, which is all that the rest of the patch sees
    reader.py      one pass over the loader, with a state every few batches
    history.py     what earlier passes have left behind in the loader
"""
