"""What the sharding and the dispatching loader have in common: the loop, and stock's interface.

The loop takes steps from a feed and hands them out. `resume.py` plans where each pass begins, and `core.py` saves
and loads. Like Accelerate's own loaders, these fake their `__class__` and pass unknown attributes on to the
`DataLoader` inside, because scripts have come to rely on that.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import wraps
from time import perf_counter
from typing import Any

from accelerate.state import GradientState
from torch.utils.data import DataLoader

from ..batches import guess_rows, to_device
from ..checkpoint import stored
from ..messages import begin_resume, warn_once
from ..process import is_distributed
from ..ranks import loads
from ..ranks.feed import Lookahead
from ..settings import settings
from ..sources import source_for
from ..sources.adapted.adapter import LoaderAdapter
from ..sources.adapted.source import AdaptedSource
from ..sources.contract import Sharding
from ..sources.epochs import Reach
from ..sources.faults import add_note
from ..state import rng
from . import sites
from .core import LoaderCore
from .observer import note_compiled_training
from .passes import Pass, Plan
from .sites import Opener
from .spread import Spread
from .stand_ins import with_stand_ins
from .waits import Bottleneck, report_bottleneck

_FORWARDED = frozenset({"collate_fn", "num_workers", "pin_memory", "prefetch_factor", "worker_init_fn"})


class _StandsInForStock(type):
    """Loaders that were prepared before `apply()` still count as instances of the rebound names."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("_stock")


class Facade(metaclass=_StandsInForStock):
    base_dataloader: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("base_dataloader", self))

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.base_dataloader if name in _FORWARDED else self, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self),), {**vars(self), "gradient_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, gradient_state=GradientState())


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def as_torchdata(loader: DataLoader) -> DataLoader:
    """The same loader as a `StatefulDataLoader`, which scripts check for. That constructor would swap the samplers."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    stateful = StatefulDataLoader([])
    vars(stateful).update(vars(loader))
    return stateful


class Loader(Facade):
    patch_core: LoaderCore
    skip_batches: int
    _first_step: int | None = None  # set by `skip_first_batches`
    _is_new_skip = False  # until its first pass
    _steps_skipped = 0  # that this leaves out, which differs after a miscount or a resize

    def _set_up(
        self, spread: Spread, stateful: bool, skip_batches: int, drop_last: bool, non_blocking: bool, iteration: int
    ) -> None:
        self.patch_core = LoaderCore(spread, iteration)
        self.use_stateful_dataloader = stateful or settings.stateful
        self.skip_batches = skip_batches
        self._drop_last = drop_last
        self._non_blocking = non_blocking
        self.gradient_state = GradientState()
        self.end_of_dataloader = False
        self.remainder = -1

    # What the two kinds of loader fill in

    def _target_device(self) -> Any:
        raise NotImplementedError

    def _expected_remainder(self) -> int:
        return -1

    def _synchronize(self) -> None:
        """Before a pass."""

    def _whole_length(self) -> int:
        return len(self.base_dataloader)

    # The loop

    def __iter__(self) -> Iterator[Any]:
        return self._batches(sites.here())

    def _batches(self, iter_called: sites.Stack) -> Iterator[Any]:
        asked_at = perf_counter()
        core = self.patch_core
        resumer = core.resumer
        if is_distributed():
            loads.check_agreement()
        core.finish_load()
        note_compiled_training()
        opener = Opener(iter_called, sites.here())
        plan = resumer.plan(self._skip_to(), opener)
        if self._is_new_skip and plan is not None and not plan.follows_load:
            plan = replace(plan, has_own_workers=True)
        self._is_new_skip = False
        device = self._target_device()
        handed_out = 0
        is_exiting = sys.is_finalizing  # A loop that is left open is closed after the modules have gone.
        while plan is not None:
            current = self._open_pass(plan, opener)
            steps = self._steps(current)
            if plan.stand_ins is not None:
                steps = with_stand_ins(steps, current, plan.stand_ins)
            plan = None
            # A thread that prefetches does nothing but wait.
            bottleneck = None if core.spread.identity.is_in_other_thread else Bottleneck()
            try:
                for batch in steps:
                    ready = [batch if device is None else to_device(batch, device, self._non_blocking)]
                    waited = perf_counter() - asked_at
                    core.wait_seconds += waited
                    has_trained = current.trained_step is not None
                    if bottleneck and (share := bottleneck.note(waited, current.feed.window, has_trained)):
                        report_bottleneck(share, self.base_dataloader, current.feed.reads_for_others)
                    yield ready.pop()  # A name would keep the batch on the device until the next one is there too.
                    asked_at = perf_counter()
                    note_compiled_training()
                    handed_out += 1
                    if current not in core.progress.open and current.trained_step is not None:
                        core.go_on_after_load(current)
                    if resumer.loaded is not None and (plan := resumer.plan_anew(current, handed_out)):
                        break
            finally:
                if not is_exiting():
                    self._close_pass(current)
            if plan is not None:
                resumer.turn_back()
            else:
                plan = resumer.plan_to_catch_up(current) or resumer.plan_to_fill_up(current, handed_out)

    def _steps(self, current: Pass) -> Iterator[Any]:
        core = self.patch_core
        progress = core.progress
        feed = current.feed
        current.start(core.spread.common_seed())
        # A thread that prefetches is out of step with the training, and with its random draws.
        is_in_step = not core.spread.identity.is_in_other_thread
        while not current.finished:
            if is_in_step and (current.trained_step is not None or current.step == current.plan.first_step):
                progress.note_moment(current)
            feed.window = progress.observer.window or 1
            try:
                step = current.replay_step() if current.step < current.replay_until else feed.step()
            except Exception as error:
                add_note(error, f"It stops the data at step {current.step + 1} of epoch {current.epoch}.")
                raise
            if step is None:
                current.finished = current.step > 0
                progress.advance(current)
                break
            batch, valid_fraction, is_last, remainder = step
            current.valid_fraction = valid_fraction
            current.finished = is_last
            current.step += 1
            if progress.latest is not current:
                progress.advance(current)
            if settings.skip_errors:  # Any batch may be short.
                current.last_rows = guess_rows(batch)
            if current.finished:
                self._note_last_batch(current, batch, remainder)
            yield batch
        current.exhausted = True
        core.spread.compare_orders(current)  # also here, for a script that is not seen to train

    def _skip_to(self) -> int | None:
        """None for plain iteration."""
        if self._first_step is not None:
            return self._first_step
        return self.skip_batches or None

    def _open_pass(self, plan: Plan, opener: Opener) -> Pass:
        core = self.patch_core
        source = core.source
        previous = core.progress.latest
        lookahead = Lookahead()
        if source.traits.continues_after_break and previous is not None and not previous.finished:
            lookahead = previous.feed.lookahead
        feed = core.spread.feed(source, lookahead, plan, self._drop_last)
        # Every rank has to take part, whether it resumes or not. One that does keeps the draws that it has loaded.
        with rng.Timeline(rng.capture()).active() if plan.resume else nullcontext():
            self._synchronize()
        reach = Reach.ALL_BEHIND if core.has_been_told_an_epoch else Reach.AS_STOCK
        source.set_epoch(core.progress.iteration, reach)
        current = Pass(core.progress.iteration, source, feed, plan, opener, reach)
        current.on_first_training = core.spread.compare_orders
        core.resumer.begin(current)
        self.begin()
        return current

    def _note_last_batch(self, current: Pass, batch: Any, remainder: int | None) -> None:
        self.end_of_dataloader = True
        current.last_rows = guess_rows(batch)
        if remainder is not None:
            self.remainder = remainder

    def _close_pass(self, left: Pass) -> None:
        core = self.patch_core
        note_compiled_training()
        left.feed.close()
        if left.finished or not core.source.traits.continues_after_break:
            left.feed.lookahead.close()
        core.resumer.close(left)
        progress = core.progress
        if progress.open and progress.latest is progress.open[-1]:
            self.end_of_dataloader = progress.open[-1].finished
        self.end()

    @property
    def data_wait_seconds(self) -> float:
        """How long this rank's loops have waited for this loader's batches, since it was prepared."""
        return self.patch_core.wait_seconds

    # Stock's interface

    def begin(self) -> None:
        self.end_of_dataloader = False
        self.remainder = self._expected_remainder()
        self.gradient_state._add_dataloader(self)  # noqa: SLF001  Accelerate's, as in its own loaders.

    def end(self) -> None:
        # A script may have reset Accelerate's state, or be exiting, by the time an abandoned loop is collected.
        with suppress(AttributeError, ValueError, TypeError):
            state = self.gradient_state
            # Stock removes every entry of a loader, also that of an outer loop over the same one.
            remaining = list(state.dataloader_references)
            del remaining[max(place for place, loader in enumerate(remaining) if loader is self)]
            state.dataloader_references = remaining
            if "active_dataloader" in vars(state):  # before it became a property
                state.active_dataloader = remaining[-1]

    def set_epoch(self, epoch: int) -> None:
        core = self.patch_core
        core.progress.set_epoch(epoch, core.source.traits.continues_after_break)
        core.resumer.set_epoch(epoch)
        core.source.set_epoch(epoch, Reach.ALL)
        core.has_been_told_an_epoch = True

    @property
    def iteration(self) -> int:
        return self.patch_core.progress.iteration

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.patch_core.progress.iteration = epoch
        self.patch_core.resumer.set_epoch(epoch)

    def __len__(self) -> int:
        return max(self._whole_length() - self._steps_skipped, 0)

    def __bool__(self) -> bool:
        return not hasattr(self.base_dataloader, "__len__") or len(self) > 0

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last batch handed out. `torch.load(weights_only=True)` can read it back."""
        return stored.to_dict(self.patch_core.position())

    @property
    def dl_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration continue at a position.

        Args:
            state_dict: From `state_dict()`, this loader's or stock's. Another library's loader also takes its own.

        Raises:
            CheckpointError: It is damaged, or lies inside an epoch of other data.
        """
        begin_resume()
        self.patch_core.load_state_dict(state_dict, is_stateful=True)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        source = getattr(vars(self).get("patch_core"), "source", None)
        if not (isinstance(source, AdaptedSource) and name in source.state_methods):
            return found

        @wraps(found)
        def warning(*args: Any, **kwargs: Any) -> Any:
            latest = self.patch_core.progress.latest
            if latest is not None and latest.feed.lookahead.items:
                warn_once(
                    f"The prepared loader has read ahead, so {name}() is off by those batches. Use "
                    "accelerator.save_state, or the prepared loader's state_dict() and load_state_dict()."
                )
            return found(*args, **kwargs)

        return warning


def read_from(loader: Loader, base: DataLoader | LoaderAdapter, sharding: Sharding) -> None:
    """Give `loader` its data: a `DataLoader`, or the adapter of another library's loader."""
    if isinstance(base, LoaderAdapter):
        loader.base_dataloader = base.loader
    else:
        if loader.use_stateful_dataloader:
            base = as_torchdata(base)
        loader.base_dataloader = base
    # A source notes which objects the script holds too, and an earlier source would count as such a holder.
    vars(loader.patch_core).pop("source", None)
    loader.patch_core.source = source_for(base, sharding)


def starting_at(loader: Loader, asked: int) -> Loader:
    """A loader whose passes begin at step `asked`, and which shares all else with `loader`."""
    core = loader.patch_core
    if core.source.traits.jumps:  # As on stock, two skips over map-style data add up.
        asked += vars(loader).get("_first_step", 0)
    loaded = core.resumer.loaded
    view = object.__new__(type(loader))
    vars(view).update(vars(loader), _first_step=asked, skip_batches=asked, end_of_dataloader=False, remainder=-1)
    vars(view).update(_original=loader)  # The script holds that for as long as it holds the view.
    vars(view).update(_is_new_skip=True)
    vars(view).update(_steps_skipped=asked if loaded is None else loaded.steps_left_out_by(asked))
    return view
