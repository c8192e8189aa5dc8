from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("", "from contextlib import").after("from functools import wraps")
    source.at("DataLoaderStateMixin").before('''
        def _end_on_exit(iterate):
            """Decorates an `__iter__` so that its dataloader leaves the gradient state on a `break` or an error."""

            @wraps(iterate)
            def wrapper(self):
                self._open_iterators = getattr(self, "_open_iterators", 0) + 1
                try:
                    yield from iterate(self)
                except BaseException:
                    # `end` would also unregister another loop over this dataloader. And an abandoned iterator can be
                    # collected after the gradient state has been reset.
                    if self._open_iterators == 1 and self.gradient_state.initialized:
                        self.end()
                    raise
                finally:
                    self._open_iterators -= 1

            return wrapper
    ''')
    for loader in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        source.at(f"{loader}.__iter__").decorate("@_end_on_exit")
