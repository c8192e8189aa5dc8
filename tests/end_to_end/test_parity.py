"""Where stock is right, the patch changes no batch and no random draw."""

from functools import partial

import pytest
from torch.utils.data import DataLoader

from tests.support import data
from tests.support.harness import Script, needs_accelerate, on_ranks, thorough_except
from tests.support.loaders import ALL

# Older versions have faults of their own here, such as an unseeded generator in `prepare`.
pytestmark = needs_accelerate("1.16")

# Stock loses the sampler of these two, and deals the third's varying batches out unevenly or not at all.
BROKEN_IN_STOCK = {"unbatched", "batches as sampler", "buckets", "unbatched stream"}
SOUND = {name: loader for name, loader in ALL.items() if name not in BROKEN_IN_STOCK}


def same_as_stock(loaders, world, options):
    def run(style):
        return {name: Script(loader, world, style, options, epochs=2).run() for name, loader in loaders.items()}

    stock = on_ranks(world, run, "skip", patched=False)
    for style in ("skip", "stateful"):
        for ours, theirs in zip(on_ranks(world, run, style), stock, strict=True):
            for name in loaders:
                assert ours[name] == theirs[name], (name, style)


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (1, {}),
        (1, {"use_seedable_sampler": True}),
        (2, {"dispatch_batches": True}),
        pytest.param(3, {"dispatch_batches": True}, marks=pytest.mark.thorough),
        (2, {"dispatch_batches": False}),
        (2, {"dispatch_batches": False, "use_seedable_sampler": True}),
        (3, {"dispatch_batches": False, "split_batches": True}),
        (3, {"dispatch_batches": True, "split_batches": True}),
        (3, {"dispatch_batches": False, "even_batches": False}),
    ],
    ids=str,
)
def test_without_workers(world, options):
    loaders = dict(SOUND)
    if options.get("dispatch_batches") is False:
        del loaders["datapipe"]  # Stock shuffles it differently on each rank.
    if options.get("even_batches") is False:
        del loaders["lazy"]  # After unequal steps the ranks' generators differ, and on stock so do their orders.
    same_as_stock(loaders, world, options)


@pytest.mark.parametrize("persistent", thorough_except([False, True], True))
@pytest.mark.parametrize(("world", "dispatch"), [(1, None), (2, True), (2, False)])
def test_with_workers(world, dispatch, persistent):
    names = ["augmented", "generator", "self-shuffling", *([] if dispatch is False else ["datapipe"])]
    loaders = {name: partial(ALL[name], num_workers=2, persistent_workers=persistent) for name in names}
    if world == 1:
        loaders["buckets"] = partial(ALL["buckets"], num_workers=2, persistent_workers=persistent)
    same_as_stock(loaders, world, {"dispatch_batches": dispatch})


def test_more_workers_than_data():
    same_as_stock({"tiny": lambda: DataLoader(data.Stream(2), 2, num_workers=3)}, 1, {})
