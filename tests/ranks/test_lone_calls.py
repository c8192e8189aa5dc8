"""What one rank may do alone on stock still works alone, and never pairs up with what the others do."""

import shutil
import threading
import time
from itertools import islice

import datasets
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import already_sharded, latest_checkpoint
from accelerate_dl_patch.ranks.balance import Balancer
from tests.support.data import StatefulStream, Stream
from tests.support.harness import (
    FORK,
    count_no_collectives,
    in_step,
    loads_without_a_random_state,
    make_accelerator,
    on_own_node,
    on_ranks,
    outcome,
    prefetched,
    rank,
)

pytestmark = [pytest.mark.matrix, loads_without_a_random_state]


def shards(*sizes, kind=StatefulStream):
    first = sum(sizes[: rank()])
    return already_sharded(DataLoader(kind(first + sizes[rank()], first)))


def gathered(accelerator, batches):
    return [sample for batch in batches for sample in accelerator.gather_for_metrics(batch).tolist()]


def backward(accelerator):
    accelerator.backward(torch.ones((), requires_grad=True))


def save_after(steps, make, folder):
    accelerator = make_accelerator(stateful=True)
    batches = iter(accelerator.prepare(make()))
    seen = gathered(accelerator, islice(batches, steps))
    accelerator.save_state(folder())
    return seen


@pytest.mark.parametrize("lone", [0, 1])
def test_on_one_machine_a_rank_with_batches_needs_no_sign_of_the_others(lone, tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader, split = accelerator.prepare(DataLoader(range(8)), shards(4, 70, kind=Stream))
        if rank() != lone:
            return None  # It neither ends nor runs a collective.
        accelerator.load_state(latest_checkpoint(tmp_path))
        return len(list(loader)), next(iter(split)).item(), len(list(split))

    on_ranks(2, save_after, 1, lambda: DataLoader(range(8)), lambda: tmp_path / "step-1")
    assert on_ranks(2, run, timeout=30)[lone] == [(3, 0, 4), (3, 4, 70)][lone]


@pytest.mark.parametrize("others", ["barrier", "uncounted barrier", "metrics", "dispatched batch", "leave"])
@pytest.mark.parametrize("lone", [0, 1])
def test_on_several_machines_a_lone_load_goes_ahead_once_the_others_are_seen_elsewhere(lone, others, tmp_path):
    def run():
        folder = on_own_node(tmp_path)
        if others == "uncounted barrier":
            count_no_collectives()
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(8)))
        dispatched = iter(accelerator.prepare(DataLoader(Stream(64))))
        next(dispatched)
        if rank() == lone:
            accelerator.load_state(latest_checkpoint(folder))
        step = loader.state_dict()["step"]
        if others == "metrics":
            accelerator.gather_for_metrics(torch.ones(1))
        elif others == "dispatched batch":
            next(dispatched)
        elif others == "leave":
            dist.destroy_process_group()
        else:
            accelerator.wait_for_everyone()
        return step

    on_ranks(2, save_after, 1, lambda: DataLoader(range(8)), lambda: on_own_node(tmp_path) / "step-1")
    assert on_ranks(2, run, timeout=30) == [int(lone == 0), int(lone == 1)]


def test_a_lone_call_is_not_taken_for_the_call_that_all_make_next(tmp_path):
    def run():
        folder = on_own_node(tmp_path)
        make_accelerator()
        alone = latest_checkpoint(folder / "other") if rank() == 0 else None
        time.sleep(0.3 * rank())
        together = latest_checkpoint(folder)
        return alone, together.rpartition("/")[2]

    for step in (1, 2):
        on_ranks(
            2, save_after, step, lambda: DataLoader(range(8)), lambda step=step: on_own_node(tmp_path) / f"s{step}"
        )
    shutil.rmtree(tmp_path / "node1" / "s2")
    assert on_ranks(2, run, timeout=30) == [(None, "s1")] * 2


def test_each_rank_may_keep_its_checkpoints_in_a_folder_of_its_own(tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(8)))
        time.sleep(0.3 * (rank() == 0))
        accelerator.load_state(latest_checkpoint(tmp_path / str(rank())))
        return [batch.item() for batch in loader]

    on_ranks(2, save_after, 2, lambda: DataLoader(range(8)), lambda: tmp_path / str(rank()) / "step-2")
    assert on_ranks(2, run, timeout=30) == [[4, 6], [5, 7]]


def test_a_late_rank_does_not_resume_from_what_rank_zero_has_saved_since(tmp_path):
    def run():
        accelerator = make_accelerator()
        accelerator.prepare(DataLoader(range(8)))
        while rank() == 1 and not (tmp_path / "step-0" / "dl_complete_rank0.json").exists():
            time.sleep(0.2)
        found = latest_checkpoint(tmp_path)
        accelerator.save_state(tmp_path / "step-0")
        return found

    assert on_ranks(2, run) == [None, None]


@pytest.mark.parametrize("peeker", [0, 1])
@pytest.mark.parametrize("late", [0, 1])
def test_a_peek_after_a_checkpoint_at_which_a_rank_had_run_out_costs_no_sample(peeker, late, tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(shards(11, 2))
        accelerator.load_state(tmp_path)
        time.sleep(0.3 * (rank() == late))
        if rank() == peeker:
            next(iter(loader))
        return gathered(accelerator, loader)

    before, _ = on_ranks(2, save_after, 3, lambda: shards(11, 2), lambda: tmp_path)
    assert [sorted(before + after) for after in on_ranks(2, run, timeout=30)] == [list(range(13))] * 2


@pytest.mark.parametrize("window", [1, 3])
def test_training_alone_shows_that_a_pass_needs_all_ranks(window):
    def run():
        accelerator = make_accelerator()
        batches, steps = iter(accelerator.prepare(shards(12, 0))), []
        while taken := [batch.item() for batch in islice(batches, window)]:
            backward(accelerator)
            steps += taken
        return steps

    first, second = on_ranks(2, run, timeout=30)
    assert (len(first), sorted(first + second)) == (6, list(range(12)))


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_may_run_out_before_the_first_collective_of_a_pass(late):
    def run():
        accelerator = make_accelerator()
        loader, seen = accelerator.prepare(shards(11, 3)), []
        time.sleep(0.3 * (rank() == late))
        for step, batch in enumerate(loader, 1):
            seen.append(batch.item())
            if step % 5 == 0:
                accelerator.wait_for_everyone()
        return seen

    assert on_ranks(2, run, timeout=30) == [[0, 1, 2, 3, 4, 7, 9], [11, 12, 13, 5, 6, 8, 10]]


@pytest.mark.parametrize("way", ["continue", "window"])
@pytest.mark.parametrize("sizes", [(18, 10), (4, 12)])
def test_a_resume_may_take_steps_before_it_trains(way, sizes, tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=way == "window", gradient_accumulation_steps=4)
        batches, seen = iter(accelerator.prepare(shards(*sizes))), []
        if resume:
            accelerator.load_state(tmp_path)
        if resume and way == "continue":
            list(islice(batches, 8 if sizes[0] > 4 else 4))
        while window := [batch.item() for batch in islice(batches, 4)]:
            backward(accelerator)
            accelerator.wait_for_everyone()
            seen += window
            if len(seen) == (8 if sizes[0] > 4 else 4) and not resume and not (tmp_path / f"saved{rank()}").exists():
                accelerator.save_state(tmp_path)
                (tmp_path / f"saved{rank()}").touch()
                seen = []
        return seen

    assert on_ranks(2, run, False, timeout=30) == on_ranks(2, run, True, timeout=30)


@pytest.mark.parametrize("peekers", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("late", [0, 1])
def test_a_peek_through_a_thread_that_is_then_abandoned(peekers, late):
    def run():
        loader = make_accelerator().prepare(shards(8, 8, kind=Stream))
        time.sleep(0.3 * (rank() == late))
        if rank() in peekers:
            next(prefetched(loader))
        return [[batch.item() for batch in in_step(prefetched(loader))] for _ in range(2)]

    assert on_ranks(2, run, timeout=30) == [[list(range(8))] * 2, [list(range(8, 16))] * 2]


@pytest.mark.parametrize("late", [0, 1])
def test_a_load_straight_after_a_save_waits_for_the_ranks_that_are_still_saving(late, tmp_path):
    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(DataLoader(range(12)))
        for _ in islice(in_step(loader), 2):
            time.sleep(0.3 * (rank() == late))
            accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        return next(iter(loader)).item()

    assert on_ranks(2, run, timeout=30) == [4, 5]


class ReadTogether(StatefulStream):
    """Its ranks wait for each other as they begin to read, as Mosaic's do."""

    def __iter__(self):
        self.barrier.wait()
        return super().__iter__()


@pytest.mark.parametrize("by_hand", [False, True])
def test_ranks_that_knew_different_things_at_the_save_begin_their_reading_together(by_hand, tmp_path):
    def run(resume):
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(shards(6, 6, kind=ReadTogether))
        if resume and by_hand:
            loader.load_state_dict(torch.load(tmp_path / f"state{rank()}"))
        elif resume:
            accelerator.load_state(tmp_path)
        if resume:
            return len(list(in_step(loader)))
        Balancer.may_run_out = lambda _: rank() == 0  # as if the ranks' reports had not reached rank 0 by the save
        for step, _ in enumerate(in_step(loader), 1):
            if step == 3:
                accelerator.save_state(tmp_path)
                torch.save(loader.state_dict(), tmp_path / f"state{rank()}")
        return None

    ReadTogether.barrier = FORK.Barrier(2)
    on_ranks(2, run, False, timeout=30)
    assert on_ranks(2, run, True, timeout=30) == [3, 3]


def test_a_pass_without_training_or_collectives_ends_as_on_stock():
    def run():
        loader = make_accelerator().prepare(shards(5, 0, 1, kind=Stream))
        return [[batch.item() for batch in loader] for _ in range(2)]

    assert on_ranks(3, run, timeout=30) == [[list(range(5))] * 2, [[], []], [[5], [5]]]


@pytest.mark.parametrize("way", ["one more", "one more from the same line", "in different branches"])
def test_the_ranks_need_not_prepare_their_loaders_alike(way):
    def run():
        accelerator = make_accelerator()

        def prepare(*sizes):
            return accelerator.prepare(shards(*sizes))

        if rank() == 0 and way != "in different branches":
            list(accelerator.prepare(shards(3, 3)) if way == "one more" else prepare(3, 3))
        loader = accelerator.prepare(shards(7, 2)) if way == "in different branches" and rank() else prepare(7, 2)
        return sorted(gathered(accelerator, loader))

    assert on_ranks(2, run, timeout=30) == [list(range(9))] * 2


def test_a_rank_is_seen_to_go_past_while_it_waits_in_the_store(tmp_path):
    """As it does in NCCL's first collective, for an id from rank 0."""

    def run():
        folder = on_own_node(tmp_path)
        make_accelerator()
        store = dist.distributed_c10d._get_default_store()
        if rank() == 0:
            latest_checkpoint(folder)
            store.set("id", "1")
        work = dist.barrier(async_op=True)
        found = store.get("id")
        work.wait()
        return found

    assert on_ranks(2, run, timeout=30) == [b"1"] * 2


def test_one_rank_may_evaluate_in_a_thread_while_all_train():
    def run():
        accelerator = make_accelerator()
        train, test = accelerator.prepare(shards(20, 9), shards(3, 3))
        seen = []
        thread = threading.Thread(target=lambda: rank() == 0 and seen.extend(batch.item() for batch in test))
        thread.start()
        steps = len(list(in_step(train)))
        thread.join()
        accelerator.wait_for_everyone()
        return steps, seen

    assert on_ranks(2, run, timeout=30) == [(15, [0, 1, 2]), (15, [])]


def test_messages_between_two_ranks_do_not_put_them_out_of_step():
    def run():
        accelerator = make_accelerator()
        if rank() < 2:
            [dist.recv, dist.send][rank()](torch.ones(1), 1 - rank())
        dist.monitored_barrier()
        return sorted(gathered(accelerator, accelerator.prepare(shards(7, 2, 1))))

    assert on_ranks(3, run, timeout=30) == [list(range(10))] * 3


def test_a_rank_whose_load_has_failed_alone_does_not_go_on_from_elsewhere(tmp_path):
    def shuffled():
        rows = datasets.Dataset.from_dict({"id": range(4)}).to_iterable_dataset().shuffle(seed=0, buffer_size=2)
        return already_sharded(DataLoader(rows, collate_fn=lambda rows: torch.tensor([rows[0]["id"]])))

    def run():
        accelerator = make_accelerator(stateful=True)
        loader = accelerator.prepare(shuffled())
        errors = [outcome(accelerator.load_state, tmp_path / "2"), outcome(list, loader)]
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path / "1")
        return errors, len(list(loader))

    for step in (1, 2):
        on_ranks(2, save_after, step, shuffled, lambda step=step: tmp_path / str(step))
    (tmp_path / "2" / ".cache" / "huggingface" / "dl_samples_0_rank1.bin").write_bytes(b"x")
    first, ((load, loop), steps) = on_ranks(2, run, timeout=30)
    assert first == (["no error"] * 2, 3)
    assert "dl_samples_0_rank1.bin is truncated or damaged" in load
    assert "Rank 0 has loaded 2, and rank 1 could not" in loop
    assert steps == 3


def test_a_rank_that_neither_comes_nor_goes_past_is_an_error_and_no_answer(tmp_path):
    def run():
        folder = on_own_node(tmp_path)
        make_accelerator()
        accelerate_dl_patch.apply(timeout=0.5)
        return outcome(latest_checkpoint, folder) if rank() == 0 else None

    assert "RankError: Rank 1 did not find the latest checkpoint within 0.5 s" in on_ranks(2, run)[0]
