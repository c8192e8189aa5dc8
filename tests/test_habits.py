"""Things that scripts, samplers and collators do which a loader has to put up with."""

from itertools import islice

import pytest
import torch
from accelerate.utils import set_seed
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler, IterableDataset, Sampler

from accelerate_dl_patch.state import rng

from .data import Numbers, Stream
from .harness import Script, alone, check_every_cut, make_accelerator, messages, on_ranks, plain
from .loaders import ALL


def straight_and_resumed(script, folder):
    """`script(save, load)` returns what it saw after its checkpoint."""
    return alone(script, folder, None), alone(script, None, folder)


class Rewinding(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.next = 0
        return self

    def __next__(self):
        if self.next == len(self.items):
            raise StopIteration
        self.next += 1
        return self.items[self.next - 1]


def test_an_iterator_that_rewinds_in_iter_is_not_rewound():
    def run():
        loaders = DataLoader(Rewinding(range(4)), 2), DataLoader(range(4), batch_sampler=Rewinding([[0, 1], [2, 3]]))
        return [[batch.tolist() for batch in islice(loader, 5)] for loader in make_accelerator().prepare(*loaders)]

    assert alone(run) == [[[0, 1], [2, 3]]] * 2


class CountingCollate:
    def __init__(self):
        self.calls = 0

    def __call__(self, samples):
        self.calls += 1
        return torch.tensor(samples) + 100 * self.calls


class OpensLazily(Stream):
    def __init__(self):
        self.file = self.offsets = None

    def __iter__(self):
        if self.offsets is None:
            self.file, self.offsets = open(__file__, "rb"), list(range(0, 90, 10))  # noqa: SIM115
        for offset in self.offsets:
            self.file.seek(offset)
            yield self.file.read(1)[0]


class Curriculum(Numbers):
    def set_epoch(self, epoch):
        self.size = 4 + 2 * epoch


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(range(8), 2, collate_fn=CountingCollate()),
        lambda: DataLoader(Stream(8), 2, collate_fn=CountingCollate()),
        lambda: DataLoader(OpensLazily(), 2),
        lambda: DataLoader(Curriculum(4), shuffle=True),
    ],
    ids=["counting collator", "counting collator on a stream", "lazy file", "length by epoch"],
)
def test_it_resumes_exactly(loader, tmp_path):
    check_every_cut(Script(loader), tmp_path)


class Adaptive(Sampler):
    def __init__(self, accelerator):
        self.accelerator, self.losses = accelerator, [0.0] * 6

    def __iter__(self):
        return iter(sorted(range(6), key=self.losses.__getitem__))


def test_what_the_script_changes_during_an_epoch_is_not_wound_back(tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful=True)
        sampler, optimizer = Adaptive(accelerator), torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        loader, optimizer, schedule = accelerator.prepare(DataLoader(range(6), sampler=sampler), optimizer, schedule)
        if load:
            accelerator.load_state(load)
        seen = []
        for epoch in range(2):
            for index in loader:
                sampler.losses[index] = -index.item()
                optimizer.step()
                schedule.step()
                seen.append((index.item(), schedule.get_last_lr()))
                if save and (epoch, index) == (0, 2):
                    accelerator.save_state(save)
        return seen[-9:]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert resumed == straight


class Scaled(Stream):
    scale = 1

    def __iter__(self):
        return (sample * self.scale for sample in self.ids)


def test_what_the_script_sets_for_the_next_epoch_is_kept(tmp_path):
    def script(save, load):
        accelerator, dataset = make_accelerator(), Scaled(3)
        loader = accelerator.prepare(DataLoader(dataset, 3))
        if load:
            accelerator.load_state(load)
        for epoch in range(bool(load), 2):
            dataset.scale = 10 + epoch
            seen = [batch.tolist() for batch in loader]
            if save and epoch == 0:
                accelerator.save_state(save)
        return seen

    assert straight_and_resumed(script, tmp_path) == ([[0, 11, 22]],) * 2


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_evaluating_before_the_checkpoint_at_an_epochs_end(stateful, capped, tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful)
        torch.manual_seed(0)
        train, evaluation = accelerator.prepare(DataLoader(range(8), shuffle=True), DataLoader(range(6)))
        if load:
            accelerator.load_state(load)
        seen = []
        for epoch in range(bool(load), 3):
            evaluation.set_epoch(0)
            seen.append([plain(batch) for batch in (*train, *islice(evaluation, 3 if capped else None))])
            if save and epoch == 0:
                accelerator.save_state(save)
        return seen[-2:]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert resumed == straight


@pytest.mark.parametrize("stateful", [False, True])
def test_rolling_back_from_inside_the_loop(stateful, tmp_path):
    def run():
        accelerator, seen = make_accelerator(stateful), []
        loader = accelerator.prepare(DataLoader(range(9), shuffle=True))
        for step, batch in enumerate(loader, 1):
            seen.append(batch.item())
            if step == 2:
                accelerator.save_state(tmp_path)
            if step == 9:
                accelerator.load_state(tmp_path)
                break
        next(iter(loader))  # A look at one batch does not use the position up.
        return seen[2:], [batch.item() for batch in (loader if stateful else accelerator.skip_first_batches(loader, 2))]

    wanted, again = alone(run)
    assert again == wanted


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("loaded_at", [6, 8, 11])
@pytest.mark.parametrize("name", ["in place", "stateful"])
def test_a_training_loop_that_goes_on_after_a_load_keeps_its_data(name, loaded_at, stateful, tmp_path):
    def run(loads):
        accelerator = make_accelerator(stateful)
        set_seed(0)
        loader = accelerator.prepare(ALL[name]())
        weight = torch.ones(1, requires_grad=True)
        seen = []
        with messages() as heard:
            for _ in range(4):
                for batch in loader:
                    accelerator.backward(weight.sum())
                    if len(seen) == 2:
                        accelerator.save_state(tmp_path)
                    if len(seen) == loaded_at and loads:
                        draws = rng.capture()
                        accelerator.load_state(tmp_path)
                        rng.restore(draws)  # What is compared is the loader alone.
                        seen.append(None)
                        continue
                    state = loader.state_dict()
                    seen.append((plain(batch), state["epoch"], state["step"]))
        return seen, heard

    wanted, _ = alone(run, False)
    wanted[loaded_at] = None
    seen, (warning,) = alone(run, True)
    assert seen == wanted
    assert "loaded inside the training loop" in warning


def test_a_sampler_decides_which_epoch_its_own_sampler_hears():
    class Offset:
        def __init__(self):
            self.sampler = DistributedSampler(range(12), num_replicas=1, rank=0)

        def set_epoch(self, epoch):
            self.sampler.set_epoch(epoch + 100)

        def __iter__(self):
            return iter(self.sampler)

        def __len__(self):
            return len(self.sampler)

    def run():
        loader = make_accelerator().prepare(DataLoader(range(12), 4, sampler=Offset()))
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    assert alone(run) == alone(run, patched=False)


def test_two_skips_over_map_style_data_add_up():
    def run():
        accelerator = make_accelerator()
        loader = accelerator.prepare(DataLoader(range(9)))
        skipped = accelerator.skip_first_batches(accelerator.skip_first_batches(loader, 2), 3)
        return len(skipped), [batch.item() for batch in skipped]

    assert alone(run) == alone(run, patched=False) == (4, [5, 6, 7, 8])


def test_a_whole_pass_inside_the_loop_does_not_move_the_position():
    def run():
        loader, positions = make_accelerator().prepare(DataLoader(range(5))), []
        for step, _ in enumerate(loader, 1):
            if step == 2:
                list(loader)
            positions.append((loader.state_dict()["epoch"], loader.state_dict()["step"]))
        return positions

    assert alone(run) == [(0, step) for step in range(1, 6)]


def test_a_look_at_the_data_before_the_first_checkpoint_costs_no_batch(tmp_path):
    def script(save, load):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
        next(iter(loader))
        loader.set_epoch(0)
        accelerator.save_state(save) if save else accelerator.load_state(load)
        return [batch.tolist() for batch in loader]

    straight, resumed = straight_and_resumed(script, tmp_path)
    assert len(straight) == 6
    assert resumed == straight


def test_one_step_after_a_resume_is_no_look_if_the_next_epoch_follows():
    def run():
        loader = make_accelerator(stateful=True).prepare(DataLoader(range(12), 2))
        list(islice(loader, 4))
        loader.load_state_dict(loader.state_dict())
        next(iter(loader))
        loader.set_epoch(1)
        return [loader.state_dict()[key] for key in ("epoch", "step")]

    assert alone(run) == [1, 0]


def test_an_iterator_left_over_from_a_look_does_not_hold_the_position():
    def run():
        loader = make_accelerator().prepare(DataLoader(range(5)))
        look = iter(loader)
        next(look)
        list(loader)
        return loader.state_dict()["_iterator_finished"], loader.iteration

    assert alone(run) == (True, 1)


class ByEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch, 99))


def test_the_scripts_own_set_epoch_on_a_wrapped_dataset_stands():
    def run():
        inner = ByEpoch(0)
        loader = make_accelerator().prepare(DataLoader(ChainDataset([inner])))
        return [(inner.set_epoch(epoch), next(iter(loader)).item())[1] for epoch in range(3)]

    assert alone(run) == [0, 1, 2]


@pytest.mark.parametrize("world", [1, 2])
def test_gather_for_metrics_keeps_several_rows_per_sample_and_trims_a_repeated_loss(world):
    def run():
        accelerator, rows, losses = make_accelerator(), [], []
        loaders = DataLoader(Stream(15), 4, collate_fn=lambda ids: torch.tensor(ids * 2)), DataLoader(range(15), 4)
        doubled, table = accelerator.prepare(*loaders)
        for batch in doubled:
            rows += accelerator.gather_for_metrics(batch).tolist()
        for _ in table:
            losses += accelerator.gather_for_metrics(torch.ones(()).repeat(4)).tolist()
        return sorted(rows), len(losses)

    assert on_ranks(world, run)[0] == (sorted([*range(15)] * 2), 15)
