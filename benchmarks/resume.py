"""Seconds from a checkpoint, or a skip, to the first batch."""

import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice

from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tests.support.library_data  # noqa: F401  It lets Mosaic import without torchvision.
from accelerate_dl_patch import FeistelSampler
from tests.support.harness import alone

from .timing import accelerator_for, interleave

BATCH, PEER_SIZE, PEER_ROUNDS = 32, 1_000_000, 7
FRACTIONS = (0.001, 0.01, 0.1, 0.9)


def _until_first(get_batches):
    start = time.perf_counter()
    batches = iter(get_batches())
    next(batches)
    return time.perf_counter() - start


def _shuffled(size, feistel=False):
    return DataLoader(range(size), BATCH, **({"sampler": FeistelSampler(size)} if feistel else {"shuffle": True}))


def _skip(patched, size, fraction, feistel=False):
    with accelerator_for(patched) as accelerator:
        loader = accelerator.prepare(_shuffled(size, feistel))
        return _until_first(lambda: accelerator.skip_first_batches(loader, int(fraction * size) // BATCH))


def _skips():
    contenders = {
        f"{name}, to {fraction:.1%}": partial(_skip, patched, 10_000_000, fraction)
        for name, patched in (("stock", False), ("patched", True))
        for fraction in (0.001, 0.9)
    }
    return interleave(contenders, 7)


def _huge_skips():
    return interleave({f"to {at:.1%}": partial(_skip, True, 10**10, at, True) for at in (0.001, 0.9)}, 15)


class Counting(IterableDataset):
    done = 0

    def __iter__(self):
        while True:
            self.done += 1
            yield self.done

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def _stream_resumes():
    def resume(patched, folder, step):
        with accelerator_for(patched) as accelerator:
            loader = accelerator.prepare(DataLoader(Counting(), 8))
            return _until_first(
                lambda: (accelerator.load_state(folder), accelerator.skip_first_batches(loader, step))[1]
            )

    with tempfile.TemporaryDirectory() as root:
        for step in (100, 100_000):
            with accelerator_for(True) as accelerator:
                deque(islice(accelerator.prepare(DataLoader(Counting(), 8)), step), 0)
                accelerator.save_state(f"{root}/{step}")
        results = {}
        for name, patched, rounds in (("patched", True, 21), ("stock", False, 2)):
            contenders = {
                f"{name}, batch {step}": partial(resume, patched, f"{root}/{step}", step) for step in (100, 100_000)
            }
            results |= interleave(contenders, rounds)
        return results


def _restoring(make, state):
    loader = make()
    return _until_first(lambda: (loader.load_state_dict(state), loader)[1])


def _ours(feistel, step):
    """A prepared loader goes on working once the patch is reverted for the other contenders."""
    with accelerator_for(True) as accelerator:
        first, *fresh = (accelerator.prepare(_shuffled(PEER_SIZE, feistel)) for _ in range(PEER_ROUNDS + 2))
        next(iter(accelerator.skip_first_batches(first, step - 1)))
    return partial(_restoring, fresh.pop, first.state_dict())


def _torchdata(step):
    make = partial(StatefulDataLoader, range(PEER_SIZE), BATCH, shuffle=True)
    deque(islice(loader := make(), step), 0)
    return partial(_restoring, make, loader.state_dict())


def _grain(step):
    import grain

    def resume():
        # Without reader threads, which is Grain's quickest way to a first batch.
        shuffled = grain.MapDataset.source(range(PEER_SIZE)).shuffle(seed=0).batch(BATCH)
        data = shuffled.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

        def restored():
            iterator = iter(data)
            iterator.set_state({"next_index": step})
            return iterator

        return _until_first(restored)

    return resume


def _mosaic(loader, step):
    def resume():
        loader.dataset.next_epoch = 0
        state = {"epoch": 0, "sample_in_epoch": step * BATCH, "num_canonical_nodes": 1, "shuffle_seed": 1}
        seconds = _restoring(lambda: loader, state)
        loader.dataset._iterator.exit()  # Its threads would go on, at the cost of the next contenders.
        return seconds

    return resume


def _peers():
    from streaming import MDSWriter, StreamingDataLoader, StreamingDataset

    with tempfile.TemporaryDirectory() as folder:
        with MDSWriter(out=folder, columns={"id": "int"}, size_limit=2**20) as writer:
            for index in range(PEER_SIZE):
                writer.write({"id": index})
        mosaic = StreamingDataLoader(StreamingDataset(local=folder, batch_size=BATCH, shuffle=True), batch_size=BATCH)
        results = {}
        for fraction in FRACTIONS:
            step = int(fraction * PEER_SIZE) // BATCH
            contenders = {
                "stock skip": partial(_skip, False, PEER_SIZE, fraction),
                "torchdata": _torchdata(step),
                "Mosaic": _mosaic(mosaic, step),
                "Grain": _grain(step),
                "patched": _ours(False, step),
                "patched, FeistelSampler": _ours(True, step),
            }
            results[f"peers at {fraction:.1%}"] = interleave(contenders, PEER_ROUNDS)
        return results


def run():
    def measure(function):
        return alone(function, patched=False, timeout=900)

    return {
        "skip, 10 M shuffled": measure(_skips),
        "skip, 10^10 with FeistelSampler": measure(_huge_skips),
        "resume of a stream": measure(_stream_resumes),
        **measure(_peers),
    }


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes, places = figure.subplots(), [fraction * PEER_SIZE for fraction in FRACTIONS]
    columns = [results[f"peers at {fraction:.1%}"] for fraction in FRACTIONS]
    for name in columns[0]:
        median, low, high = ([1000 * column[name][key] for column in columns] for key in ("median", "q1", "q3"))
        (line,) = axes.loglog(places, median, "o-" if "patched" in name else ".--", label=name)
        axes.fill_between(places, low, high, color=line.get_color(), alpha=0.15)
    axes.set(xlabel="position in a shuffled epoch of 1,000,000 samples", ylabel="ms to the first batch")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=110)
