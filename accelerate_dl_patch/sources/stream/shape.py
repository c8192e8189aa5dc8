"""What a prepared stream is made of, and the `Layout` that follows from it.

By the time that a source gets a stream, Accelerate may have cut it by file or wrapped it in an `IterableDatasetShard`.
That wrapper is taken apart here. Its striding is done by the workers instead, so that they can seek.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader

from ...checkpoint.layout import BY_FILE, BY_THE_DATA, STREAM, Layout
from ..contract import Sharding
from ..share import Share
from .kind import kind_of


class StreamShape:
    def __init__(self, loader: DataLoader, sharding: Sharding) -> None:
        self._loader = loader
        self.sharding = sharding
        self.dataset: Any = loader.dataset  # that this rank reads
        self.stride: Any = None  # Accelerate's wrapper, if there was one
        if type(self.dataset) is IterableDatasetShard:
            self.stride = self.dataset
            self.dataset = self.stride.dataset
        self.whole = self.dataset if sharding.whole is None else sharding.whole
        self.kind = kind_of(self.dataset)
        self.traits = self.kind.traits(self.dataset)
        self.description = self.kind.describe(self.dataset)
        self.as_prepared = self._find_layout()

    @property
    def needs_one_order(self) -> bool:
        """Whether samples are lost unless all ranks shuffle alike."""
        return self.as_prepared.split is not None or self.stride is not None

    def share(self) -> Share:
        share = Share(self._loader.batch_size or 1, drop_last=self._loader.drop_last)
        if self.stride is None:
            return share
        return replace(share, index=self.stride.process_index, count=self.stride.num_processes, pad=True)

    def layout(self) -> Layout:
        loader = self._loader
        return replace(
            self.as_prepared, batch_size=loader.batch_size, workers=loader.num_workers, length=self._length()
        )

    def _length(self) -> Any:
        length: Any = self.description.size
        with suppress(TypeError, NotImplementedError):
            if self.sharding.measures and length is None:
                length = len(self.dataset)
        return length

    def _find_layout(self) -> Layout:
        sharding = self.sharding
        share = self.share()
        own_split = self.kind.own_split(self.dataset)
        whole = self.description if self.whole is self.dataset else self.kind.describe(self.whole)
        splits = self.kind.resizer.possible_splits(self.whole, sharding.may_dispatch)
        layout = Layout(
            kind=STREAM,
            batch_size=None,
            workers=None,
            length=None,
            elastic=self.stride is None,
            shares=share.count,
            world=share.count,
            rank=share.index,
            split_batches=self.stride is not None and self.stride.split_batches,
            prepared_length=whole.whole_size or self._length(),
            length_follows_epoch=hasattr(self.dataset, "set_epoch") and self.description.size is None,
            label=whole.label,
            pipeline=whole.pipeline,
            possible_splits=() if sharding.is_declared and own_split is None else splits,
        )
        if sharding.own_part is None:
            return layout
        index, count = sharding.own_part
        layout = replace(layout, mode=BY_THE_DATA, world=count, rank=index, elastic=False)
        if sharding.whole is not None:
            return replace(layout, split=BY_FILE)
        if own_split is not None and own_split.ranks == count and own_split.cause in splits:
            return replace(layout, split=own_split.cause)
        return replace(layout, possible_splits=())
