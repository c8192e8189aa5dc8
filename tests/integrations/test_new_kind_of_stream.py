"""A whole integration, as an example: a stream that splits itself by rank, and resumes on other ranks."""

from itertools import islice

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from accelerate_dl_patch.sources.stream.kind import KINDS, Description, OwnSplit, StreamKind
from accelerate_dl_patch.sources.stream.resizer import Resizer
from tests.support.harness import make_accelerator, on_ranks, outcome, rank, world_size


class Files(IterableDataset):
    """Stands for the library's dataset."""

    def __init__(self, files, rank, world):
        self.files, self.rank, self.world = files, rank, world
        self.done = 0

    def __len__(self):
        return sum(map(len, self.files[self.rank :: self.world]))

    def __iter__(self):
        own = self.files[self.rank :: self.world]
        if worker := get_worker_info():
            own = own[worker.id :: worker.num_workers]
        for sample in [sample for file in own for sample in file][self.done :]:
            self.done += 1
            yield sample
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


BY_RANK = "Files(rank, world)"


class FilesResizer(Resizer):
    def possible_splits(self, dataset, may_dispatch):
        return (BY_RANK,)

    def copy_for(self, dataset, shard):
        return Files(dataset.files, shard.rank, shard.world)


class FilesKind(StreamKind):
    resizer = FilesResizer()

    def matches(self, dataset):
        return isinstance(dataset, Files)

    def describe(self, dataset):
        return Description("Files", whole_size=f"{len(dataset.files)} files")

    def own_split(self, dataset):
        return OwnSplit(BY_RANK, dataset.world) if dataset.world > 1 else None


FILES = [range(number**2, (number + 1) ** 2) for number in range(8)]


def leg(folder, workers, steps=None, files=FILES):
    """With `steps` it saves after so many, and otherwise it resumes."""
    KINDS.append(FilesKind())  # the row in `integrations/__init__.py`
    accelerator = make_accelerator(stateful=True)
    loader = accelerator.prepare(DataLoader(Files(files, rank(), world_size()), 2, num_workers=workers))
    if steps is None:
        accelerator.load_state(folder)
    batches = iter(loader)
    seen = [sample for batch in islice(batches, steps) for sample in accelerator.gather_for_metrics(batch).tolist()]
    if steps is not None:
        accelerator.save_state(folder)
    return seen


@pytest.mark.parametrize(("before", "after", "workers"), [(2, 3, 0), (2, 1, 2), (1, 2, 0)])
def test_it_resumes_on_other_ranks_with_each_sample_once(before, after, workers, tmp_path):
    first = on_ranks(before, leg, tmp_path, workers, 5)[0]
    rest = on_ranks(after, leg, tmp_path, workers)[0]
    assert sorted(first + rest) == list(range(64))


def test_other_data_does_not_pass_for_a_resize(tmp_path):
    on_ranks(2, leg, tmp_path, 0, 5)
    errors = on_ranks(3, outcome, leg, tmp_path, 0, None, FILES[:-1])
    assert all("the dataset length was 8 files and is 7 files" in error for error in errors)
