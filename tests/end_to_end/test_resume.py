"""A resumed run equals the one that never stopped, at every step."""

from functools import partial
from itertools import product

import pytest
from torch.utils.data import DataLoader

from tests.support import data
from tests.support.harness import Script, accelerate_has, check_every_cut, needs_accelerate, thorough_except
from tests.support.loaders import ALL, INDEXED, STREAMS

pytestmark = pytest.mark.matrix
LAYOUTS = {
    "one rank": (1, {}),
    "sharded": (2, {"dispatch_batches": False}),
    "dispatched": (2, {"dispatch_batches": True}),
}
# Each kind of data in the layout that Accelerate gives it by default, and a few in the other one.
QUICK = [
    *product([*INDEXED, "stateful", "datapipe"], ["sharded"]),
    *product([*STREAMS, "augmented", "buckets"], ["dispatched"]),
]


@pytest.mark.parametrize(("name", "layout"), thorough_except(list(product(ALL, LAYOUTS)), *QUICK))
def test_without_workers(name, layout, tmp_path):
    if (name, layout) == ("buckets", "sharded") and not accelerate_has("1.16"):
        pytest.skip("older versions cannot shard batches of varying sizes")
    world, options = LAYOUTS[layout]
    check_every_cut(Script(ALL[name], world, options=options), tmp_path)


@pytest.mark.parametrize("persistent", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("augmented", "sharded"),
        ("generator", "one rank"),
        pytest.param("lazy", "dispatched", marks=pytest.mark.thorough),
        ("buckets", "one rank"),
        ("collator's generator", "one rank"),
        ("self-shuffling", "dispatched"),
        ("stateful", "sharded"),
        ("stateful iterator", "one rank"),
        pytest.param("datapipe", "dispatched", marks=pytest.mark.thorough),
    ],
)
def test_with_workers(name, layout, persistent, tmp_path):
    world, options = LAYOUTS[layout]
    loader = partial(ALL[name], num_workers=2, persistent_workers=persistent)
    check_every_cut(Script(loader, world, "skip", options), tmp_path, every=2 if world > 1 else 4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["augmented", "self-shuffling", "stateful"])
@pytest.mark.parametrize(
    ("style", "sets_epoch"), [("skip", True), ("skip", False), ("by hand", True), ("stateful", False)]
)
@pytest.mark.thorough
def test_styles_of_script(style, sets_epoch, name, layout, tmp_path):
    world, options = LAYOUTS[layout]
    check_every_cut(Script(ALL[name], world, style, options, sets_epoch=sets_epoch), tmp_path)


@pytest.mark.parametrize("name", ["augmented", "stateful", "datapipe"])
@pytest.mark.parametrize(
    "options",
    [
        {"dispatch_batches": False},
        {"dispatch_batches": False, "split_batches": True},
        {"dispatch_batches": True, "split_batches": True},
        pytest.param({"use_seedable_sampler": True}, marks=needs_accelerate("0.33")),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_three_ranks_with_different_seeds(name, options, tmp_path):
    check_every_cut(Script(ALL[name], 3, options=options, seed_by_rank=True, epochs=2), tmp_path)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.thorough
def test_a_stream_far_beyond_its_first_snapshots(workers, tmp_path):
    def loader():
        return DataLoader(data.StatefulStream(110), 2, collate_fn=data.noisy_collate, num_workers=workers)

    check_every_cut(Script(loader, epochs=2), tmp_path, every=7 if workers else 1)
