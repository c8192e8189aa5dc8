"""The loader in which every rank reads for itself."""

from contextlib import suppress
from typing import Any

from accelerate import data_loader
from accelerate.utils import synchronize_rng_states
from torch.utils.data import DataLoader

from ..ranks.balance import Balancer
from ..ranks.channel import Channel, process_count
from ..ranks.feed import Feed
from ..ranks.lookahead import Lookahead
from ..sources.dealer import Samplers
from ..sources.indexed import IndexedSource
from ..sources.libraries import LoaderAdapter
from ..sources.stream import StreamSource
from .base import Loader
from .epoch import Plan

StockShard: Any = data_loader.DataLoaderShard


def _seed_of_rank_zero(seed: int) -> int:
    return Channel.meet("enter the loop over the data").exchange(seed)[0]


class DataLoaderShard(Loader, StockShard):
    """Replaces `accelerate.data_loader.DataLoaderShard`, and takes the same arguments."""

    _stock = StockShard
    _own_shard: tuple[int, int] | None = None  # (index, count), if the data and not Accelerate does the splitting
    _talks = False  # whether it may use collectives

    def __init__(
        self,
        dataset: Any,
        device: Any = None,
        rng_types: list[Any] | None = None,
        synchronized_generator: Any = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        self.device, self.rng_types, self.synchronized_generator = device, rng_types, synchronized_generator
        self.torch_device_mesh = torch_device_mesh
        base = dataset if isinstance(dataset, LoaderAdapter) else DataLoader(dataset, **kwargs)
        self._set_up(base, use_stateful_dataloader, skip_batches, _drop_last, _non_blocking, iteration)

    def _target_device(self) -> Any:
        return self.device

    def _synchronize(self) -> None:
        if self.rng_types is not None:
            synchronize_rng_states(self.rng_types, self.synchronized_generator)

    def _counts_are_equal(self) -> bool:
        if self._own_shard is None:
            return True
        samplers = Samplers(self.base_dataloader) if isinstance(self._source, IndexedSource) else None
        return samplers is not None and samplers.distributed

    def _feed(self, lookahead: Lookahead, plan: Plan) -> Feed:
        source = self._source
        if not self._talks or process_count() == 1:
            return Feed(lookahead)
        if isinstance(source, StreamSource):
            source.common_seed = _seed_of_rank_zero
        if not self._counts_are_equal():
            assert self._own_shard is not None
            # Reading further ahead hides the wait, but without workers it would reorder the random draws.
            depth = 2 if self._drop_last and getattr(self, "num_workers", None) else 1
            length = (
                self._whole_length() if plan.advance and not plan.seek and isinstance(source, IndexedSource) else None
            )
            channel = Channel.meet("enter the loop over the data")
            return Balancer(lookahead, channel, self._own_shard[0], self._drop_last, depth, length)
        if not isinstance(source, StreamSource):
            return Feed(lookahead)
        replays = plan.advance or (plan.seek and not source.seekable)
        return Feed(lookahead, Channel.meet("enter the loop over the data") if replays else None)

    def _spread(self) -> dict[str, Any]:
        index, count, split = *(self._own_shard or (0, 1)), False
        mode = "sharded by the data" if self._own_shard else "sharded by Accelerate"
        if isinstance(self._source, IndexedSource):
            samplers = Samplers(self.base_dataloader)
            if samplers.distributed or self._own_shard is None:
                share, split = samplers.share(), getattr(samplers.shard, "split_batches", False)
                index, count, mode = share.index, share.count, "sharded by Accelerate"
        elif isinstance(self._source, StreamSource) and (stride := self._source.stride) is not None:
            index, count, split = stride.process_index, stride.num_processes, stride.split_batches
        return {"mode": mode, "world": count, "rank": index, "split_batches": split}

    def _expected_remainder(self) -> int:
        with suppress(TypeError, AttributeError, NotImplementedError):
            if not self._drop_last and isinstance(self._source, IndexedSource):
                samplers = Samplers(self.base_dataloader)
                # The sampler, not the dataset, says how many samples an epoch has.
                counted = samplers.own.sampler if samplers.flat and not samplers.distributed else self.dataset
                return len(counted) % self.total_batch_size
            if not self._drop_last and self._measures and self._own_shard is None:
                return len(getattr(self._source, "dataset", self.dataset)) % self.total_batch_size
        return -1

    @property
    def total_batch_size(self) -> int:
        layout = self._layout
        if layout["batch_size"] is None or not self._source.knows_padding:
            return super().total_batch_size
        return layout["batch_size"] * layout["world"]


class StatefulDataLoaderShard(DataLoaderShard):
    """A `DataLoaderShard` that continues at its position after `load_state`.

    Its `state_dict()` describes exactly the batches handed out, however far it has read ahead.
    """

    def _set_up(self, base: Any, stateful: bool, *args: Any) -> None:
        super()._set_up(base, True, *args)
