"""`datasets` pipelines that are described as plain data, so that a test can edit them."""

import dataclasses
import json

import datasets
from datasets.distributed import split_dataset_by_node

ROWS = 60  # of each source. Source n has the ids from 1000 n on.
HAS_WHOLE_MIXTURES = not datasets.__version__.startswith("3.")


def source(folder, number, files):
    """The even ones are JSON Lines files, which are read in several tables each."""
    ids = range(1000 * number, 1000 * number + ROWS)
    if number % 2:
        return datasets.Dataset.from_dict({"id": ids}).to_iterable_dataset(files)
    paths = [folder / f"source{number}of{files}" / f"part{part}.jsonl" for part in range(files)]
    for part, path in enumerate(paths):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(json.dumps({"id": each}) + "\n" for each in ids[part::files]))
    options = {"split": "train", "streaming": True, "cache_dir": str(folder / "cache"), "chunksize": 100}
    return datasets.load_dataset("json", data_files=list(map(str, paths)), **options)


def ids_of(number):
    return set(range(1000 * number, 1000 * number + ROWS))


def twice(batch):
    return {"id": [each for each in batch["id"] for _ in range(2)]}


STEPS = {
    "map": lambda stream: stream.map(lambda row: {"id": row["id"] + 0}),
    "batched map": lambda stream: stream.map(lambda batch: {"id": list(batch["id"])}, batched=True, batch_size=7),
    "filter": lambda stream: stream.filter(lambda row: row["id"] % 5 != 3),
    "batched filter": lambda stream: stream.filter(
        lambda ids: [each % 7 != 2 for each in ids], input_columns="id", batched=True, batch_size=9
    ),
    "twice": lambda stream: stream.map(twice, batched=True, batch_size=5),
}
FILTERED = {"filter": lambda each: each % 5 == 3, "batched filter": lambda each: each % 7 == 2}


@dataclasses.dataclass(frozen=True)
class Pipeline:
    weights: tuple = ((0, 1),)  # each source's number and weight. Without any weight, they take turns.
    of_first: tuple = ()  # the steps on source 0 alone
    before: tuple = ()  # the shuffle
    buffer: int = 0
    after: tuple = ()
    files: int = 1
    format: str | None = None
    node: tuple | None = None  # a rank and a world size

    @property
    def steps(self):
        return (*self.of_first, *self.before, *self.after)

    def build(self, folder):
        numbers = [number for number, _ in self.weights]
        members = [with_steps(source(folder, each, self.files), () if each else self.of_first) for each in numbers]
        stream = members[0] if len(members) == 1 else self._mixture(members)
        stream = with_steps(stream, self.before)
        stream = stream.shuffle(seed=3, buffer_size=self.buffer) if self.buffer else stream
        stream = with_steps(stream, self.after)
        stream = split_dataset_by_node(stream, *self.node) if self.node else stream
        return stream.with_format(self.format) if self.format else stream

    def _mixture(self, members):
        total = sum(weight for _, weight in self.weights)
        weights = [weight / total for _, weight in self.weights] if all(each for _, each in self.weights) else None
        strategy = "all_exhausted_without_replacement" if HAS_WHOLE_MIXTURES else "first_exhausted"
        return datasets.interleave_datasets(members, weights, seed=1, stopping_strategy=strategy)


def with_steps(stream, names):
    for name in names:
        stream = STEPS[name](stream)
    return stream
