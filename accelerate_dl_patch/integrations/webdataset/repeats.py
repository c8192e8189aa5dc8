"""`repeat` and `with_epoch`, which run a pipeline's stages again and again, and may cut the result off.

Both a dataset and the `WebLoader` around it can have them, so the counting is here, apart from what is repeated.
"""

from collections.abc import Callable, Iterator
from typing import Any

from .state import RepeatState


class Repeats:
    def __init__(self, pipeline: Any, saved: RepeatState | None) -> None:
        self._most_sweeps = getattr(pipeline, "repetitions", 1)  # A plain `DataLoader` has neither attribute.
        is_cut_off = self._most_sweeps != 1 and pipeline.nsamples > 0
        self._most_items = pipeline.nsamples if is_cut_off else None
        self._sweeps_done = saved.sweeps_done if saved else 0
        self._items = saved.items if saved else 0
        self._sweep_has_yielded = saved is not None  # A state is always from just after an item.

    def state(self) -> RepeatState:
        return RepeatState(self._sweeps_done, self._items)

    def items(self, begin_sweep: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        while self._sweeps_done < self._most_sweeps and self._items != self._most_items:
            for item in begin_sweep():
                self._items += 1
                self._sweep_has_yielded = True
                yield item
                if self._items == self._most_items:
                    return
            if not self._sweep_has_yielded:  # An empty dataset would be repeated for ever.
                return
            self._sweeps_done += 1
            self._sweep_has_yielded = False
