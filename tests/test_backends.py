"""What lies around a loader in large jobs, as far as it needs no extra install. `tests/backends/` has the rest."""

import functools
import inspect
import pickle

import accelerate
import datasets
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import DistributedType, set_seed
from torch.utils.data import DataLoader

from accelerate_dl_patch import already_sharded, apply, status
from accelerate_dl_patch.state import rng

from .data import Numbers, Stream
from .harness import alone, make_accelerator, messages, needs_accelerate, on_ranks, outcome, plain, rank

# torch.distributed.checkpoint


def shuffled():
    return DataLoader(Numbers(48), 2, shuffle=True, generator=torch.Generator().manual_seed(3))


def split_stream():
    rows = datasets.Dataset.from_dict({"id": range(48)}).to_iterable_dataset(6)
    return DataLoader(rows.shuffle(seed=1, buffer_size=4), 2)


class Application:
    """A `Stateful` of the script's own."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"weight": torch.ones(2), "data": [{"train": self.loader.state_dict()}]}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"][0]["train"])


class PickledByRank(Application):
    """Keeps the ranks' states apart by itself."""

    def state_dict(self):
        return {f"rank{rank()}": pickle.dumps(self.loader.state_dict())}

    def load_state_dict(self, state):
        self.loader.load_state_dict(pickle.loads(state[f"rank{rank()}"]))


TREES = {
    "top": lambda loader: {"loader": loader},
    "nested": lambda loader: {"data": {"loader": loader}},
    "wrapped": lambda loader: {"app": Application(loader)},
    "pickled": lambda loader: {"app": PickledByRank(loader)},
}


def prepared(make_loader, dispatch=False):
    accelerator = make_accelerator(stateful=True, dispatch_batches=dispatch)
    set_seed(0)
    return accelerator.prepare(make_loader())


def save_in_mid_epoch(loader, save):
    """The batches before the save, and those after it."""
    batches = iter(loader)
    before = [plain(next(batches)) for _ in range(3)]
    save()
    return before, [plain(batch) for batch in batches]


@pytest.mark.parametrize(("make_loader", "dispatch"), [(shuffled, False), (split_stream, False), (split_stream, True)])
def test_dcp_resumes_wherever_the_loader_is_in_the_tree(make_loader, dispatch, tmp_path):
    def save():
        loader = prepared(make_loader, dispatch)
        pending = []

        def save_all():
            for name, tree in TREES.items():
                dcp.save(tree(loader), checkpoint_id=tmp_path / name)
            group = torch.distributed.new_group()
            pending.append(dcp.async_save({"loader": loader}, checkpoint_id=tmp_path / "async", process_group=group))

        _, after = save_in_mid_epoch(loader, save_all)
        pending[0].result()
        return after

    def load():
        rests = []
        for name, tree in (TREES | {"async": TREES["top"]}).items():
            loader = prepared(make_loader, dispatch)
            dcp.load(tree(loader), checkpoint_id=tmp_path / name)
            rests.append([plain(batch) for batch in loader])
        loader = prepared(make_loader, dispatch)
        state = loader.state_dict()
        dcp.load({"loader": state}, checkpoint_id=tmp_path / "top")
        loader.load_state_dict(state)
        return [*rests, [plain(batch) for batch in loader]]

    for after, rests in zip(on_ranks(2, save), on_ranks(2, load), strict=True):
        assert len(after) == 9
        assert rests == [after] * 6


@needs_accelerate("1.12")
@pytest.mark.parametrize(
    ("make_loader", "worlds"), [(shuffled, (2, 3)), (split_stream, (2, 3)), (split_stream, (2, 1))]
)
def test_dcp_finishes_the_epoch_on_another_world_size(make_loader, worlds, tmp_path):
    def save():
        loader = prepared(make_loader)
        return save_in_mid_epoch(loader, lambda: dcp.save({"loader": loader}, checkpoint_id=tmp_path))[0]

    def load():
        loader = prepared(make_loader)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return [plain(batch) for batch in loader]

    ranks = on_ranks(worlds[0], save) + on_ranks(worlds[1], load)
    assert sorted(sample for batches in ranks for (ids,) in batches for sample in ids) == list(range(48))


@needs_accelerate("1.0")
def test_dcp_says_what_a_checkpoint_lacks(tmp_path):
    def in_order():
        return DataLoader(Numbers(12), 2)

    def save_on_stock():
        loader = prepared(in_order)
        return save_in_mid_epoch(loader, lambda: dcp.save({"loader": loader}, checkpoint_id=tmp_path))[1]

    def load():
        loader = prepared(in_order)
        with pytest.raises(dcp.CheckpointException, match=r"Missing key.*other"):
            dcp.load({"other": loader}, checkpoint_id=tmp_path)
        with messages() as heard:
            lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load({"loader": loader, "other": prepared(in_order)}, checkpoint_id=tmp_path, planner=lenient)
        return [plain(batch) for batch in loader], " ".join(heard)

    after = alone(save_on_stock, patched=False)
    rest, heard = alone(load)
    assert rest == after
    assert "written without accelerate_dl_patch" in heard
    assert "no position for 'other'" in heard


# Wrappers around the loader


class Halving:
    """Has the attributes and the behaviour of DeepSpeed's adapter for sequence parallelism, on one rank."""

    def __init__(self, loader):
        self.dl = loader
        self.iter = iter(loader)
        self.micro_batches = []

    def __len__(self):
        return 2 * len(self.dl)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.micro_batches:
            batch = next(self.iter, None)
            if batch is None:
                self.iter = iter(self.dl)
                raise StopIteration
            self.micro_batches = [{key: rows[half::2] for key, rows in batch.items()} for half in (0, 1)]
        return self.micro_batches.pop(0)


def test_a_skip_counts_the_micro_batches_of_ulysses(tmp_path):
    def run(done=None):
        accelerator = make_accelerator()
        set_seed(0)
        adapter = Halving(accelerator.prepare(DataLoader([{"id": n} for n in range(8)], 2, shuffle=True)))
        if done is not None:
            accelerator.load_state(tmp_path / str(done))
        seen = []
        with messages() as heard:
            for loader in (adapter if done is None else accelerator.skip_first_batches(adapter, done), adapter):
                for batch in loader:
                    accelerator.backward(torch.ones((), requires_grad=True))
                    seen.append(batch["id"].item())
                    if done is None:
                        accelerator.save_state(tmp_path / str(len(seen)))
        return seen, [message for message in heard if not message.startswith("Resuming")]

    whole, _ = alone(run)
    assert alone(lambda: [run(done) for done in range(1, 9)]) == [(whole[done:], []) for done in range(1, 9)]


def trainer_tests():
    pytest.importorskip("transformers", "5.0")
    from . import test_trainer

    return test_trainer


def test_trainer_under_ulysses_is_exact_between_batches_and_warns_inside_one(tmp_path):
    helpers = trainer_tests()

    class SequenceParallel(helpers.Trainer):
        def get_sp_size(self):
            return 2

        def _prepare_for_training(self, *args):
            model, loader = super()._prepare_for_training(*args)
            return model, Halving(loader)

    def run(step=None):
        options = {"max_steps": 14, "save_strategy": "no" if step else "steps"}
        trainer = helpers.make_trainer(tmp_path, lambda: helpers.table(6), SequenceParallel, **options)
        with messages() as heard:
            trainer.train(step and str(tmp_path / f"checkpoint-{step}"))
        return trainer.model.seen, trainer.model.layers[0].weight.tolist(), " ".join(heard)

    whole, weights, _ = alone(run)
    assert sorted(whole[:6]) == sorted(whole[6:12]) == list(range(6))
    assert len(whole) == 14
    *between, inside = alone(lambda: [run(step) for step in (2, 6, 8, 3)])
    assert [each[:2] for each in between] == [(whole[step:], weights) for step in (2, 6, 8)]
    assert not any("middle of a batch" in each[2] for each in between)
    assert inside[0][:8] == whole[4:12]
    assert "leaves out the last 1 of this one" in inside[2]


class OwnLoader:
    def __iter__(self):
        return iter(range(6))


def test_deepspeed_prepares_a_loader_that_is_no_dataloader(tmp_path):
    def run(resume):
        accelerate.Accelerator._prepare_deepspeed = lambda self, *things: things  # as stock, for such a loader
        apply(stateful=True)
        accelerator = make_accelerator(stateful=True)
        loader, other = accelerator._prepare_deepspeed(already_sharded(OwnLoader()), "other")
        if resume:
            accelerator.load_state(tmp_path)
            return list(loader), other
        batches = iter(loader)
        next(batches)
        accelerator.save_state(tmp_path)

    alone(run, False, patched=False)
    assert alone(run, True, patched=False) == ([1, 2, 3, 4, 5], "other")


def test_a_save_under_megatron_warns(tmp_path):
    def run():
        accelerate.Accelerator.save_state = lambda self, output_dir: "saved"  # Stock's would import Megatron-LM.
        apply()
        accelerator = make_accelerator()
        accelerator.state.distributed_type = DistributedType.MEGATRON_LM
        with messages() as heard:
            return accelerator.save_state(tmp_path), heard

    result, (warning,) = alone(run, patched=False)
    assert result == "saved"
    assert "does not save the position" in warning


# What works on stock


def test_split_batches_splits_the_rows_that_the_collator_has_made():
    def run():
        def one_row_per_rank(samples):
            return torch.tensor([[samples[0], 0], [samples[0], 1]])

        loader = DataLoader(Stream(3), 1, collate_fn=one_row_per_rank)
        return [batch.tolist() for batch in make_accelerator(split_batches=True).prepare(loader)]

    assert on_ranks(2, run) == [[[[sample, each]] for sample in range(3)] for each in range(2)]


def test_the_evaluation_that_a_resume_makes_up_for_ignores_the_same_keys(tmp_path):
    helpers = trainer_tests()

    def run(resume):
        options = {"max_steps": 4, "save_steps": 2, "eval_strategy": "epoch"}
        trainer = helpers.make_trainer(tmp_path, lambda: helpers.table(4), **options)
        ignored = []
        trainer.evaluate = lambda ignore_keys: ignored.append(ignore_keys) or {}
        trainer.train(resume, ignore_keys_for_eval=["extra"])
        return ignored

    assert alone(run, None) == alone(run, str(tmp_path / "checkpoint-2")) == [["extra"]] * 2


# New releases


def with_new_option(function):
    @functools.wraps(function, assigned=("__name__", "__qualname__"), updated=())
    def newer(*args, new_option=False, **kwargs):
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    parameters = [
        *signature.parameters.values(),
        inspect.signature(newer, follow_wrapped=False).parameters["new_option"],
    ]
    newer.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))
    return newer


@pytest.mark.matrix
@pytest.mark.parametrize("value", [False, True])
def test_an_option_that_accelerate_adds_is_warned_about_only_in_use(value):
    def run():
        module = accelerate.data_loader
        for owner, name in [
            (module.DataLoaderShard, "__init__"),
            (module.DataLoaderDispatcher, "__init__"),
            (module, "prepare_data_loader"),
            (module, "skip_first_batches"),
            (accelerate.Accelerator, "_prepare_one"),
            (accelerate.Accelerator, "gather_for_metrics"),
        ]:
            setattr(owner, name, with_new_option(getattr(owner, name)))
        accelerate.accelerator.prepare_data_loader = module.prepare_data_loader
        apply()
        accelerator = make_accelerator()
        with messages() as heard:
            loaders = [
                module.DataLoaderShard(range(6), new_option=value),
                module.DataLoaderDispatcher(range(6), new_option=value),
                module.prepare_data_loader(already_sharded(OwnLoader()), new_option=value),
                module.skip_first_batches(accelerator.prepare(DataLoader(range(6))), 0, new_option=value),
                accelerator._prepare_one(already_sharded(OwnLoader()), True, new_option=value),
            ]
            gathered = accelerator.gather_for_metrics(torch.arange(6), new_option=value)
        return [[int(batch) for batch in loader] for loader in (*loaders, gathered)], heard

    batches, heard = alone(run, patched=False)
    assert batches == [list(range(6))] * 6
    assert ["'new_option'" in message for message in heard] == [True] * 6 * value


def test_a_back_end_that_no_longer_fits_is_left_alone_with_a_warning():
    def run():
        del dcp.state_dict_loader._load_state_dict
        with messages() as heard:
            error = outcome(apply)
        return error, heard, [name for name in status().patched if name.startswith("torch.distributed.checkpoint")]

    error, (warning,), patched = alone(run, patched=False)
    assert (error, patched) == ("no error", [])
    assert "cannot save a loader" in warning


def test_the_generator_of_any_kind_of_device_is_restored():
    class Device:
        state = torch.tensor([1], dtype=torch.uint8)

        def is_initialized(self):
            return True

        def get_rng_state(self):
            return self.state

        def set_rng_state(self, state):
            self.state = state

    def run():
        device = Device()
        torch.accelerator.current_accelerator = lambda: torch.device("xpu")
        torch.get_device_module = {torch.device("xpu"): device}.get
        rng._accelerator.cache_clear()
        saved = rng.capture()
        device.state = device.state + 1
        rng.restore(saved)
        return device.state.item()

    assert alone(run) == 1
