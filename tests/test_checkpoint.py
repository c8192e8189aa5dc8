"""Files, formats and bad input."""

import collections
import copy
import datetime
import hashlib
import io
import os
import random
import shutil
import signal
import tracemalloc
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from accelerate_dl_patch import RankError, latest_checkpoint
from accelerate_dl_patch.checkpoint.encoding import TAG, decode, encode, from_bytes, to_bytes
from accelerate_dl_patch.checkpoint.stored import FORMAT

from .data import Numbers, StatefulStream, Stream
from .harness import (
    Script,
    alone,
    loads_without_a_random_state,
    make_accelerator,
    messages,
    needs_accelerate,
    on_own_node,
    on_ranks,
    outcome,
    rank,
    warnings_in,
)
from .loaders import ALL

pytestmark = pytest.mark.matrix


def save_at(folder, wanted):
    return lambda accelerator, cut: cut == wanted and accelerator.save_state(folder)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def plant_trap(path):
    body = to_bytes({"position": Trap(path.parent / "sprung")})
    old, new = path.read_bytes().split()[2], hashlib.sha256(body).hexdigest().encode()
    path.write_bytes(b"accelerate_dl_patch %d %s\n%s" % (FORMAT, new, body))
    rewrite(path.parent / "dl_complete_rank1.json", lambda record: record.replace(old, new))


DAMAGE = {
    "truncated": (lambda path: rewrite(path, lambda data: data[:-9]), "truncated or damaged"),
    "empty": (lambda path: path.write_bytes(b""), "truncated or damaged"),
    "flipped": (lambda path: rewrite(path, lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]), "checksum"),
    "missing": (Path.unlink, "rank1.bin is missing"),
    "newer": (
        lambda path: rewrite(path, lambda data: data.replace(b"patch %d " % FORMAT, b"patch %d " % (FORMAT + 1), 1)),
        "Upgrade",
    ),
    "code": (plant_trap, "cannot be loaded safely"),
    "unfinished": (lambda path: (path.parent / "dl_complete_rank0.json").unlink(), "never finished"),
    "a folder": (lambda path: (path.unlink(), path.mkdir()), "rank1.bin cannot be read"),
    "a dead link": (lambda path: (path.unlink(), path.symlink_to("gone")), "rank1.bin cannot be read"),
    "mixed": (lambda path: shutil.copy(path.parent.parent / "later" / path.name, path), "different saves"),
    "random state": (lambda path: (path.parent / "random_states_1.pkl").write_bytes(b"x"), "random_states_1.pkl"),
}


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.glob("*/*")}


def test_damage_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    script = Script(ALL["drop last"], 2)
    saves = {(0, 2): "good", (0, 3): "later"}
    on_ranks(
        2,
        lambda: script.run(
            save=lambda accelerator, cut: cut in saves and accelerator.save_state(tmp_path / saves[cut])
        ),
    )
    for name, (damage, _) in DAMAGE.items():
        damage(shutil.copytree(tmp_path / "good", tmp_path / name) / "dl_position_0_rank1.bin")
    before = contents_of(tmp_path)

    def run():
        accelerator, loader = script.start()
        untouched = loader.state_dict(), torch.get_rng_state().tolist()
        errors = {name: outcome(accelerator.load_state, tmp_path / name) for name in DAMAGE}
        return errors, untouched == (loader.state_dict(), torch.get_rng_state().tolist())

    for errors, unchanged in on_ranks(2, run):
        assert all(
            error.startswith("CheckpointError") and DAMAGE[name][1] in error for name, error in errors.items()
        ), errors
        assert unchanged
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("keeps_header", [False, True])
def test_a_gigabyte_of_zeros_is_refused_in_little_memory(keeps_header, tmp_path):
    script = Script(ALL["drop last"])
    alone(lambda: script.run(save=save_at(tmp_path, (0, 2))))
    with (tmp_path / "dl_position_0_rank0.bin").open("r+b") as file:
        file.truncate(len(file.readline()) * keeps_header)
        file.truncate(2**30)

    def run():
        accelerator, _ = script.start()
        tracemalloc.start()
        return outcome(accelerator.load_state, tmp_path), tracemalloc.get_traced_memory()[1]

    error, peak = alone(run)
    assert error.startswith("CheckpointError")
    assert "dl_position_0_rank0.bin is truncated or damaged" in error
    assert peak < 2**25


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (DataLoader(Numbers(20)), DataLoader(Numbers(21)), "the dataset length was 20 and is 21"),
        (DataLoader(Stream(20)), DataLoader(Numbers(20)), "the kind of data was stream"),
        (DataLoader(Stream(20)), DataLoader(Stream(5)), "ended after 5 samples"),
        (DataLoader(Stream(20)), DataLoader(Stream(40, 20)), "first batch after the resume differs"),
    ],
    ids=["length", "kind", "shorter stream", "other content"],
)
def test_a_changed_loader_is_noticed(first, second, said, tmp_path):
    world = 1 if "differs" in said else 2  # That is a warning, on the rank that reads.
    on_ranks(world, lambda: Script(lambda: first).run(save=save_at(tmp_path, (0, 4))))
    errors = on_ranks(world, outcome, Script(lambda: second).run, tmp_path, (0, 4))
    assert all(said in error for error in errors), errors


def test_a_state_dict_is_a_safe_snapshot_that_rolls_the_same_loader_back():
    def run():
        loader = make_accelerator().prepare(DataLoader(StatefulStream(60), 2))
        seen, states = [], []
        for batch in loader:
            seen.append(batch.tolist())
            states.append((loader.state_dict(), copy.deepcopy(loader.state_dict())))
        assert [(state["_num_yielded"], state["_iterator_finished"]) for state, _ in states] == [
            (n + 1, n == 29) for n in range(30)
        ]
        for step in (20, 3):
            stream = io.BytesIO()
            torch.save(states[step][0], stream)
            loader.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
            assert loader.state_dict() == states[step][0] == states[step][1]
            assert [batch.tolist() for batch in loader] == seen[step + 1 :]
        return outcome(loader.load_state_dict, {"model": 1}), outcome(
            loader.load_state_dict, {**states[0][0], "step": None}
        )

    unrelated, damaged = alone(run)
    assert "not a dict with the keys ['model']" in unrelated
    assert "damaged" in damaged


class Bookmark:
    pass


class HoldsAnObject(StatefulStream):
    def state_dict(self):
        return {**super().state_dict(), "extra": Bookmark()}


def test_a_state_that_could_not_be_loaded_is_left_out_with_a_warning(tmp_path):
    script = Script(lambda: DataLoader(HoldsAnObject(8)), epochs=1)

    def run(is_allowed):
        torch.serialization.add_safe_globals([Bookmark] * is_allowed)
        whole, told = warnings_in(lambda: script.run(save=save_at(tmp_path, (0, 3))))
        assert script.run(tmp_path, (0, 3)) == whole[3:]
        return told

    (warning,) = alone(run, False)
    assert "Bookmark" in warning
    assert "add_safe_globals" in warning
    assert alone(run, True) == []


scalars = (
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.text() | st.just(TAG) | st.binary() | st.dates()
)
values = st.recursive(
    scalars | st.floats(allow_nan=False) | st.lists(st.integers(-(2**32), 2**32), min_size=17) | st.frozensets(scalars),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(scalars, inner)
        | st.lists(inner).map(collections.deque)
    ),
    max_leaves=8,
)


@given(values)
def test_plain_values_survive_the_file(value):
    assert decode(from_bytes(to_bytes(encode(value)))) == value


def test_library_values_survive_the_file():
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.array(["a", None]),
        np.float16(2),
        np.zeros(2, "i4,U3"),
        np.empty((0, 2)),
    ]
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    others = [collections.defaultdict(list, a=[1]), Path("a"), datetime.timedelta(2), range(1, 9, 2), {(1, b""): 2}]
    loaded = decode(from_bytes(to_bytes(encode([arrays, generators, others]))))
    assert [repr(array) for array in loaded[0]] == [repr(array) for array in arrays]
    assert [generator.random() for generator in loaded[1]] == [generator.random() for generator in generators]
    assert repr(loaded[2]) == repr(others)


def test_a_kill_during_a_save_leaves_the_last_checkpoint_to_load(tmp_path):
    class DiesWhenSaved:
        armed = False

        def state_dict(self):
            return os.kill(os.getpid(), signal.SIGKILL) if self.armed and rank() == 1 else {}

        def load_state_dict(self, state):
            pass

    def run(resume):
        project = ProjectConfiguration(
            str(tmp_path), automatic_checkpoint_naming=True, total_limit=1, iteration=int(resume)
        )
        accelerator, bomb = make_accelerator(True, project_config=project), DiesWhenSaved()
        loader = accelerator.prepare(DataLoader(range(20)))
        accelerator.register_for_checkpointing(bomb)
        if resume:
            assert "never finished" in outcome(accelerator.load_state, tmp_path / "checkpoints" / "checkpoint_1")
            accelerator.load_state(None)
        for step, batch in enumerate(loader):
            bomb.armed = step == 1
            accelerator.save_state()
            if resume:
                accelerator.wait_for_everyone()
                return batch.item()

    with pytest.raises(RankError):
        on_ranks(2, run, False)
    assert on_ranks(2, run, True) == [2, 3]
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_1"]


@needs_accelerate("0.34")
@pytest.mark.parametrize("style", ["stateful", "skip"])
@pytest.mark.parametrize(("name", "world"), [("sequential", 2), ("stateless", 1)])
def test_a_stock_checkpoint_loads_with_a_message(name, world, style, tmp_path):
    script = Script(ALL[name], world, style, epochs=1)

    def save(accelerator, cut):
        for turn in range(world):  # Stock's ranks write one file.
            if cut == (0, 2) and turn == rank():
                accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()

    def resume():
        with messages() as heard:
            return script.run(tmp_path, (0, 2)), heard

    whole = on_ranks(world, lambda: script.run(save=save), patched=False)[0]
    rest, heard = on_ranks(world, resume)[0]
    assert [entry[:3] for entry in rest] == [entry[:3] for entry in whole[2:]]
    assert "written without accelerate_dl_patch" in heard[0]


def test_a_position_that_set_epoch_drops_is_not_dropped_silently(tmp_path):
    def run():
        script = Script(ALL["sequential"])
        script.run(save=save_at(tmp_path, (1, 2)))
        with messages() as heard:
            script.run(tmp_path, (0, 0))
        return heard

    assert "set_epoch(0) was called" in alone(run)[0]


def test_the_latest_checkpoint_may_be_stocks_under_any_name(tmp_path):
    def save():
        for name in ("iter_9", "iter_10"):
            make_accelerator().save_state(tmp_path / name)

    alone(save, patched=False)
    (tmp_path / "samples_11").mkdir()
    assert alone(latest_checkpoint, tmp_path) == str(tmp_path / "iter_10")


def saved_under(folder, *names):
    accelerator = make_accelerator()
    accelerator.prepare(DataLoader(range(8)))
    for name in names:
        accelerator.save_state(folder / name)


@pytest.mark.parametrize(
    ("names", "patched"),
    [
        (["epoch_9_step_900", "epoch_11_step_1100"], True),
        (["epoch_9_step_900", "epoch_11_step_1100"], False),
        (["loss_0.9_step_9", "loss_0.2_step_10"], True),
        (["step_900", "epoch_2"], True),
    ],
)
def test_the_latest_checkpoint_does_not_depend_on_the_order_of_a_download(names, patched, tmp_path):
    alone(saved_under, tmp_path, *names, patched=patched)
    for age, name in enumerate(names):
        os.utime(tmp_path / name, (2e9 - age,) * 2)
    assert alone(latest_checkpoint, tmp_path) == str(tmp_path / names[-1])


def test_finding_the_latest_checkpoint_lists_each_folder_once(tmp_path):
    def run():
        listed, listdir = [], os.listdir
        os.listdir = lambda path: (listed.append(path), listdir(path))[1]
        return latest_checkpoint(tmp_path), len(listed)

    alone(saved_under, tmp_path, *(f"epoch_{step}_step_{step}" for step in range(40)))
    found, listings = alone(run)
    assert found.endswith("epoch_39_step_39")
    assert listings < 50


@pytest.mark.parametrize("fault", ["unreadable", "deep record", "deep trainer state", "wrong types"])
def test_a_folder_that_cannot_be_read_is_passed_over(fault, tmp_path):
    def run():
        listdir = os.listdir

        def as_another_user(path):
            if Path(path).name in ("step-2", "theirs-7"):
                raise PermissionError(13, "Permission denied")
            return listdir(path)

        if fault == "unreadable":
            os.listdir = as_another_user
        return warnings_in(latest_checkpoint, tmp_path)

    alone(saved_under, tmp_path, "step-1", "step-2")
    (tmp_path / "theirs-7").mkdir()
    record = tmp_path / "step-2" / "dl_complete_rank0.json"
    if fault == "deep record":
        record.write_text("[" * 200_000)
    elif fault == "deep trainer state":
        (tmp_path / "step-2" / "rng_state.pth").touch()
        (tmp_path / "step-2" / "trainer_state.json").write_text("[" * 200_000)
    elif fault == "wrong types":
        rewrite(record, lambda text: text.replace(b'"processes": 1', b'"processes": 1e99'))
    found, (warning,) = alone(run)
    assert found == str(tmp_path / "step-1")
    assert "step-2 was never finished or cannot be read" in warning


@pytest.mark.parametrize("steps", [(7, 3), (10, 3), (20, 10)], ids=["mid-epoch", "an epoch's end", "two ends"])
@pytest.mark.parametrize("own_disks", [False, True])
@loads_without_a_random_state
def test_files_of_two_runs_do_not_load_as_one_save(steps, own_disks, tmp_path):
    def start():
        accelerator = make_accelerator(stateful=True)
        return accelerator, accelerator.prepare(DataLoader(range(20)))

    def save(count):
        folder = on_own_node(tmp_path / str(count)) if own_disks else tmp_path / str(count)
        accelerator, loader = start()
        for _ in islice((batch for _ in range(2) for batch in loader), count):
            accelerator.backward(torch.ones((), requires_grad=True))
        accelerator.save_state(folder)

    def load():
        folder = on_own_node(old) if own_disks else old
        accelerator, loader = start()
        error = outcome(accelerator.load_state, folder)
        return error if own_disks else (loader.iteration, len(list(loader)))

    new, old = (tmp_path / str(count) for count in steps)
    for count in steps:
        on_ranks(2, save, count)
    for path in new.rglob("*rank0*"):  # The job died as it overwrote the other run's folder.
        shutil.copy(path, old / path.relative_to(new))
    results = on_ranks(2, load)
    if own_disks:
        assert all("mixes files from different saves" in error for error in results)
    else:
        assert results == [(steps[0] // 10, 10 - steps[0] % 10)] * 2


@loads_without_a_random_state
def test_loaders_that_the_script_has_let_go_of_are_not_saved(tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        torch.manual_seed(0)
        kept = [accelerator.prepare(DataLoader(range(10 + size), shuffle=True)) for size in range(6)]
        training = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(40))), 0)
        if resume:
            accelerator.load_state(tmp_path / "30")
            return [loader.iteration for loader in kept], training.state_dict()["step"]
        list(kept[0])
        for step, _ in enumerate(islice(training, 30), 1):
            accelerator.backward(torch.ones((), requires_grad=True))
            list(accelerator.prepare(DataLoader(range(4))))
            accelerator.save_state(tmp_path / str(step))
        return [loader is each for loader, each in zip(kept, accelerator._dataloaders, strict=False)]

    assert alone(run, False) == [True] * 6
    assert [len(list((tmp_path / step).glob("dl_position*"))) for step in ("2", "30")] == [7, 7]
    assert alone(run, True) == ([1, 0, 0, 0, 0, 0], 30)


@loads_without_a_random_state
def test_the_loader_that_was_trained_on_last_is_saved_although_the_script_has_let_go_of_it(tmp_path):
    def round_of(accelerator, number):
        for _ in islice(accelerator.prepare(DataLoader(range(100 * number, 100 * number + 9))), 3):
            accelerator.backward(torch.ones((), requires_grad=True))
        list(accelerator.prepare(DataLoader(range(4))))

    def run(resume):
        accelerator = make_accelerator(stateful=True)
        if resume:
            accelerator.load_state(tmp_path)
            loader = accelerator.prepare(DataLoader(range(900, 909)))
            return loader.state_dict()["step"], [batch.item() for batch in accelerator.skip_first_batches(loader, 3)]
        for number in range(10):
            round_of(accelerator, number)
        accelerator.save_state(tmp_path)
        return [path.name for path in tmp_path.glob("dl_position*")]

    assert alone(run, False) == ["dl_position_18_rank0.bin"]
    assert alone(run, True) == (3, list(range(903, 909)))


@loads_without_a_random_state
def test_a_random_state_that_is_whole_but_refused_by_torch_is_only_a_warning(tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(4)))
        for _ in loader:
            accelerator.save_state(tmp_path)
            break
        torch.save({"numpy_random_seed": Fraction(1, 2)}, tmp_path / "random_states_0.pkl")
        with messages() as heard:
            accelerator.load_state(tmp_path)
        return heard, [batch.item() for batch in loader]

    (warning,), rest = alone(run)
    assert "cannot load" in warning
    assert rest == [1, 2, 3]
