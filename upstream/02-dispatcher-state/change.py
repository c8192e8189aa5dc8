from pathlib import Path

from anchors import Source

PROJECT = "accelerate"
FAILS_WITH = "AssertionError|TypeError: .*NoneType"  # a state past the end leaves no batch to send


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    fetch = "DataLoaderDispatcher._fetch_batches"
    for remaining in (3, 2, 1):
        source.at(fetch, "_update_state_dict", which=(1, remaining)).delete()
    source.at(fetch, "try:", which=(1, 2)).before("""
        # This fetch runs one step ahead of the user, so the state to resume from is the one before its first read.
        self._update_state_dict()
    """)
    source.at(fetch).before("""
        def adjust_state_dict_for_prefetch(self):
            # `_fetch_batches` takes its snapshot between two steps, which leaves nothing to subtract.
            pass
    """)
