"""A `datasets` pipeline that is edited between a save and a resume."""

import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import accelerate_dl_patch
from accelerate_dl_patch import CheckpointError
from accelerate_dl_patch import messages as patch_messages
from tests.support.edited_streams import FILTERED, HAS_WHOLE_MIXTURES, ROWS, STEPS, Pipeline, ids_of, source
from tests.support.faults import backward, told_by
from tests.support.harness import alone, make_accelerator, messages, on_ranks, thorough_except
from tests.support.hf_streams import Wrapper

pytestmark = [pytest.mark.matrix, pytest.mark.usefixtures("quick_and_offline")]
needs_whole_mixtures = pytest.mark.skipif(not HAS_WHOLE_MIXTURES, reason="it ends with its first source before 4.2")

TWO = ((0, 1), (1, 1))
TOKENIZED = Pipeline(TWO, buffer=20, after=("batched map",), files=4)


def run(stream, save=None, load=None, workers=0, stateful=True, **options):
    """This rank's ids before and after the save, which is a step and a folder, and what it was told."""
    patch_messages._warned.clear()
    accelerator = make_accelerator(stateful, **options)
    loader = accelerator.prepare(DataLoader(stream, 3, num_workers=workers))
    before, after = [], []
    with messages() as heard:
        if load is not None:
            accelerator.load_state(load)
        for step, batch in enumerate(loader, 1):
            backward(accelerator)
            ids = accelerator.gather_for_metrics(batch["id"] if isinstance(batch, dict) else batch).tolist()
            (before if save and step <= save[0] else after).extend(ids)
            if save and step == save[0] and not loader.end_of_dataloader:
                accelerator.save_state(save[1])
    return before, after, heard


def check_every_row_comes_once(pipelines, earlier, later, heard):
    last = pipelines[-1]
    times = 2 if "twice" in last.after else 1
    counts = Counter(earlier + later)
    if not any("a second time" in line for line in heard):
        assert max(counts.values()) == times
    if HAS_WHOLE_MIXTURES or all(len(each.weights) == 1 for each in pipelines):
        filters = [FILTERED[name] for each in pipelines for name in each.steps if name in FILTERED]
        wanted = {each for number, _ in last.weights for each in ids_of(number) if not any(f(each) for f in filters)}
        assert [each for each in wanted if counts[each] < times] == []
    if not any("already past" in line for line in heard):
        filters = [FILTERED[name] for name in last.before + last.after if name in FILTERED]
        assert [each for each in later if any(is_out(each) for is_out in filters)] == []


NAMES = [name for name in STEPS if name != "twice"]
chains = st.lists(st.sampled_from(NAMES), max_size=2, unique=True).map(tuple)


@st.composite
def edited(draw, old):
    place = draw(st.sampled_from(["of_first", "before", "after", "weights", "weights"]))
    if place == "weights":
        kept = draw(st.sampled_from(old.weights))[0]
        numbers = draw(st.permutations(list({kept, *draw(st.sets(st.integers(0, 3), max_size=2))})))
        return replace(old, weights=tuple((number, draw(st.integers(1, 4))) for number in numbers))
    chain, name = list(getattr(old, place)), draw(st.sampled_from(NAMES))
    if name in chain:
        chain.remove(name)
    else:
        chain.insert(draw(st.integers(0, len(chain) - ("twice" in chain))), name)
    return replace(old, **{place: tuple(chain)})


@st.composite
def histories(draw):
    numbers = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True))
    first = Pipeline(
        weights=tuple((number, draw(st.integers(1, 4))) for number in numbers),
        before=draw(chains),
        buffer=draw(st.sampled_from([0, 8, 20])),
        after=draw(chains) + draw(st.sampled_from([(), (), ("twice",)])),
        files=draw(st.integers(1, 3)),
        format=draw(st.sampled_from([None, "torch"])),
    )
    second = draw(edited(first))
    third = draw(edited(second))
    returning = dict(third.weights).keys() & dict(first.weights).keys() - dict(second.weights).keys()
    assume(not returning)  # It would count as new.
    return first, second, third


@needs_whole_mixtures
@settings(max_examples=25, phases=["explicit", "generate"], suppress_health_check=list(HealthCheck))
@given(histories(), st.integers(1, 8), st.integers(1, 4))
@example((TOKENIZED, *[replace(TOKENIZED, weights=TWO[:1])] * 2), 5, 2)
def test_seeded_edits_lose_and_repeat_nothing_and_resume_exactly(pipelines, step, later_step):
    def history(folder):
        first, second, third = (each.build(folder) for each in pipelines)
        start, _, _ = run(first, save=(step, folder / "first"))
        middle, end, heard = run(second, save=(later_step, folder / "second"), load=folder / "first")
        check_every_row_comes_once(pipelines[:2], start, middle + end, heard)
        if (folder / "second").exists():
            assert run(pipelines[1].build(folder), load=folder / "second")[1] == end
            _, other_end, more = run(third, load=folder / "second")
            check_every_row_comes_once(pipelines, start + middle, other_end, heard + more)

    with tempfile.TemporaryDirectory() as folder:
        alone(history, Path(folder))


LANGUAGE_MODEL = replace(TOKENIZED, after=("batched map", "twice"))
EDITS = {
    "filter": {"after": ("filter", "batched map", "twice")},
    "weights": {"weights": ((0, 1), (1, 4))},
    "source added": {"weights": ((2, 1), (1, 1), (0, 1))},
}
SPREADS = {"dispatched": {}, "by file": {"dispatch_batches": False}}
CASES = [(edit, spread) for edit in EDITS for spread in SPREADS]


@pytest.mark.parametrize(("edit", "spread"), thorough_except(CASES, CASES[0], CASES[5]))
def test_on_several_ranks_with_workers_under_the_bare_apply(edit, spread, tmp_path):
    changes = {name: tuple(each for each in value if each != "twice") for name, value in EDITS[edit].items()}
    pipelines = [TOKENIZED, replace(TOKENIZED, **changes)]
    first, second = (each.build(tmp_path) for each in pipelines)
    options = {"workers": 2, "stateful": False, **SPREADS[spread]}

    def script(stream, **more):
        return run(stream, **options, **more)

    before, _, _ = on_ranks(2, lambda: script(first, save=(5, tmp_path / "saved")))[0]
    _, after, heard = on_ranks(2, lambda: script(second, load=tmp_path / "saved"))[0]
    assert heard[0].startswith("The pipeline has been edited")
    check_every_row_comes_once(pipelines, before, after, heard)


@pytest.mark.parametrize("edit", EDITS)
def test_a_map_that_joins_rows_goes_on_in_the_middle_of_its_batch(edit, tmp_path):
    pipelines = [LANGUAGE_MODEL, replace(LANGUAGE_MODEL, **EDITS[edit])]
    before, _, _ = alone(lambda: run(pipelines[0].build(tmp_path), save=(5, tmp_path / "saved")))
    _, after, heard = alone(lambda: run(pipelines[1].build(tmp_path), load=tmp_path / "saved"))
    assert not any("a second time" in line for line in heard)
    check_every_row_comes_once(pipelines, before, after, heard)


@pytest.mark.parametrize("form", [None, "torch"])
@pytest.mark.parametrize("buffer", [0, 20])
@pytest.mark.parametrize("edit", [{"after": ("filter",)}, {"weights": ((0, 1), (1, 4))}], ids=["filter", "weights"])
def test_ranks_that_take_every_other_row_take_up_the_stream_at_one_place(edit, buffer, form, tmp_path):
    def on_node(pipeline, **options):
        return run(replace(pipeline, node=(int(os.environ["RANK"]), 2)).build(tmp_path), **options)

    first = Pipeline(TWO, buffer=buffer, format=form)
    first.build(tmp_path)
    before, _, _ = on_ranks(2, lambda: on_node(first, save=(5, tmp_path / "saved")))[0]
    _, after, heard = on_ranks(2, lambda: on_node(replace(first, **edit), load=tmp_path / "saved"))[0]
    check_every_row_comes_once([first, replace(first, **edit)], before, after, heard)


def rest_after_edit(folder, first, second, step=7, **options):
    before, _, _ = alone(lambda: run(first, save=(step, folder / "saved"), **options))
    _, after, heard = alone(lambda: run(second, load=folder / "saved", **options))
    return before, after, heard


AROUND = {
    "take": lambda stream, other: stream.take(50),
    "skip": lambda stream, other: stream.skip(4),
    "concatenation": lambda stream, other: datasets.concatenate_datasets([other, stream]),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_map_may_be_added_below_a_step_that_counts(name, tmp_path):
    def build(steps):
        return AROUND[name](Pipeline(after=steps).build(tmp_path), source(tmp_path, 1, 1).take(10))

    before, after, _ = rest_after_edit(tmp_path, build(()), build(("map",)))
    assert before + after == [row["id"] for row in build(())]


def test_a_filter_whose_code_is_edited_goes_on_at_the_same_row(tmp_path):
    def build(bad):
        return source(tmp_path, 0, 1).filter(lambda row: row["id"] not in bad)

    before, after, _ = rest_after_edit(tmp_path, build({3}), build({3, 19, 20, 40}))
    assert (before[-1], after) == (21, [each for each in range(22, ROWS) if each != 40])


def test_the_log_says_what_was_matched(tmp_path):
    second = Pipeline(((2, 1), (0, 3)), after=("filter",)).build(tmp_path)
    *_, heard = rest_after_edit(tmp_path, Pipeline(TWO).build(tmp_path), second)
    assert heard[0] == (
        "The pipeline has been edited: the filter <lambda> is added, a table is dropped, source2of1/part0.jsonl is "
        "added, the weights were 0.5/0.5 and are 0.25/0.75. These sources go on where they were: "
        "source0of1/part0.jsonl."
    )


def test_files_that_have_moved_are_no_edit(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "there").mkdir()
    first, second = (Pipeline(((0, 1), (2, 1)), buffer=8, files=2).build(tmp_path / each) for each in ("here", "there"))
    _, rest, _ = alone(lambda: run(first, save=(7, tmp_path / "saved")))
    _, after, (line,) = alone(lambda: run(second, load=tmp_path / "saved"))
    assert after == rest
    assert line.startswith("Resuming at")


def test_rows_in_a_buffer_go_through_a_map_that_is_added_before_it(tmp_path):
    def build(adds):
        stream = source(tmp_path, 0, 2)
        return (stream.map(lambda row: {"id": -row["id"]}) if adds else stream).shuffle(seed=0, buffer_size=20)

    before, after, _ = rest_after_edit(tmp_path, build(False), build(True))
    assert sorted(before + [-each for each in after]) == list(range(ROWS))


def mixture(*sources):
    return datasets.interleave_datasets(list(sources)).shuffle(seed=0, buffer_size=8)


def renaming(stream):
    """Its buffer has rows without an id."""
    renamed = stream.map(lambda row: {"other": row["id"]}, remove_columns="id").shuffle(seed=0, buffer_size=8)
    return renamed.map(lambda row: {"id": row["other"]})


REFUSED = {
    "it has a shuffle": lambda of: (of(0, 2), of(0, 2).shuffle(seed=0)),
    "was 2 shards and is 3 shards": lambda of: (of(0, 2), of(0, 3)),
    "the indices that it takes are not known": lambda of: (of(0, 1), of(0, 1).filter(lambda *_: True, True)),
    "the smallest source had 4 files and has 1": lambda of: (mixture(of(0, 4), of(1, 4)), mixture(of(0, 4), of(2, 1))),
    "a wrapper": lambda of: (Wrapper(of(0, 1)), Wrapper(STEPS["filter"](of(0, 1)))),
    "lack the columns ['id']": lambda of: (renaming(of(0, 1)), of(0, 1).shuffle(seed=0, buffer_size=8)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_carried_over_is_named(words, tmp_path):
    first, second = REFUSED[words](lambda number, files: source(tmp_path, number, files))
    workers = 2 * ("smallest" in words)
    alone(lambda: run(first, save=(2, tmp_path / "saved"), workers=workers))
    told = alone(told_by, CheckpointError, lambda: run(second, load=tmp_path / "saved", workers=workers))
    assert words in told
    assert 'on_mismatch="continue"' in told


@pytest.mark.parametrize("stateful", [False, True])
def test_continue_skips_as_many_steps_of_the_new_data(stateful, tmp_path):
    def script(stream, **options):
        accelerate_dl_patch.apply(on_mismatch="continue")
        return run(stream, stateful=stateful, **options)

    first, second = source(tmp_path, 0, 2), source(tmp_path, 0, 3)
    on_ranks(2, lambda: script(first, save=(4, tmp_path / "saved")))
    _, after, heard = on_ranks(2, lambda: script(second, load=tmp_path / "saved"))[0]
    assert after == [row["id"] for row in second][4 * 2 * 3 :]
    assert "goes on after step 4 of the new data" in heard[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("stateful", "on_mismatch"), [(False, "raise"), (True, "continue")])
def test_a_mismatch_that_shows_only_in_reading_goes_on_as_on_stock(stateful, on_mismatch, workers, tmp_path):
    def script(stream, **options):
        accelerate_dl_patch.apply(on_mismatch=on_mismatch)
        return run(stream, stateful=stateful, workers=workers, **options)

    second = source(tmp_path, 0, 2).shuffle(seed=0, buffer_size=8)
    alone(lambda: script(renaming(source(tmp_path, 0, 2)), save=(4, tmp_path / "saved")))
    assert alone(lambda: script(second, load=tmp_path / "saved"))[1] == alone(script, second)[1][12:]


def test_the_columns_of_a_map_that_is_removed_before_a_shuffle_leave_the_buffer(tmp_path):
    first, second = source(tmp_path, 0, 1).map(lambda _: {"more": 1}), source(tmp_path, 0, 1)
    before, after, _ = rest_after_edit(tmp_path, *(each.shuffle(seed=0, buffer_size=8) for each in (first, second)))
    assert sorted(before + after) == list(range(ROWS))


def test_another_seed_goes_on_with_a_warning(tmp_path):
    *_, heard = rest_after_edit(tmp_path, *(source(tmp_path, 1, 6).shuffle(seed, buffer_size=8) for seed in (0, 1)))
    assert any("have another order than in the saved run" in line for line in heard)
