"""`verify`, and wrong usage of any command."""

import json
import random

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader

from accelerate_dl_patch import FeistelSampler, verify
from accelerate_dl_patch.cli import main
from tests.support.commands import command
from tests.support.data import Numbers, StatefulStream, Stream
from tests.support.loaders import ALL


class CountsLate(StatefulStream):
    def __iter__(self):
        for sample in self.ids[self.done :]:
            yield sample
            self.done += 1
        self.done = 0


class ForgetsItsBuffer(StatefulStream):
    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class Unseeded(Numbers):
    def __getitem__(self, index):
        return {"id": index, "crop": np.random.default_rng().random()}


class CannotLoad(StatefulStream):
    def load_state_dict(self, state):
        raise NotImplementedError("not written yet")


def test_verify_passes_a_sound_loader_and_fails_it_in_stock():
    report = verify(ALL["augmented"], ranks=2)
    assert (report.exact, report.method, report.first_difference, report.advice) == (True, "sought", None, [])
    assert report.resumed_after == [3, 4, 24]
    assert report.state_bytes > 0 < report.seconds
    stock = verify(ALL["augmented"], ranks=2, stock=True)
    assert not stock
    assert "apply()" in str(stock)


def test_the_size_of_the_state_includes_a_shuffle_buffers_samples():
    def noise():
        for seed in range(100):
            yield {"noise": random.Random(seed).randbytes(10_000)}

    rows = datasets.IterableDataset.from_generator(noise).shuffle(seed=0, buffer_size=50)
    report = verify(lambda: DataLoader(rows), steps=40)
    assert report.exact
    assert report.state_bytes > 49 * 10_000


def test_verify_says_how_to_avoid_a_replay():
    report = verify(lambda: DataLoader(Stream(200), 2))
    assert (report.exact, report.method) == (True, "replayed")
    assert "state_dict()" in report.advice[0]
    assert len(report.advice) == 1  # The patch warns in the same words.


@pytest.mark.parametrize(
    ("dataset", "field", "advice"),
    [
        (CountsLate(200), "batch", "count a sample before yielding"),
        (ForgetsItsBuffer(200), "batch", "must hold its buffers"),
        (Unseeded(200), "batch['crop']", "unseeded"),
    ],
    ids=["late", "buffer", "unseeded"],
)
def test_verify_finds_the_first_difference(dataset, field, advice):
    report = verify(lambda: DataLoader(type(dataset)(200), 2))
    assert report.first_difference == {"resumed_after": 3, "batch": 4, "rank": 0, "field": field}
    assert not report
    assert advice in str(report)


def with_a_lambda_in_its_worker():
    return DataLoader(range(20), 2, num_workers=1, collate_fn=lambda samples: [-sample for sample in samples])


def test_the_workers_of_a_named_target_start_as_they_would_in_a_script():
    report = verify(f"{__name__}:with_a_lambda_in_its_worker", steps=4)
    assert report.exact, str(report)


def test_verify_reports_a_crash():
    report = verify(lambda: DataLoader(CannotLoad(200), 2), ranks=2)
    assert not report
    assert "not written yet" in report.error


def split_stream():
    rows = datasets.Dataset.from_dict({"id": range(60)})
    return DataLoader(rows.to_iterable_dataset(6).shuffle(seed=0, buffer_size=4), 2)


def test_verify_resumes_a_split_stream_on_more_ranks():
    report = verify(split_stream, ranks=2, resume_ranks=3, steps=6)
    assert (report.exact, report.samples, report.lost, report.repeated) == (True, 60, 0, 0), str(report)
    assert report.resumed_after == [1, 3]


def test_verify_counts_the_samples_that_a_resize_loses():
    report = verify(lambda: DataLoader(ForgetsItsBuffer(40), 2), ranks=1, resume_ranks=2, steps=6)
    assert (report.exact, report.samples) == (False, 40), str(report)
    assert report.lost - report.repeated == 4  # what the buffer held
    assert "must hold its buffers" in str(report)


def test_a_resize_is_not_failed_for_random_transforms_or_drop_last():
    def make_loader():
        return DataLoader(Unseeded(41), 3, sampler=FeistelSampler(41), drop_last=True)

    report = verify(make_loader, ranks=2, resume_ranks=1, steps=6)
    assert report.exact, str(report)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["verify", "tests.support.loaders"], "MODULE:FUNCTION"),
        (["verify", "nowhere:loader"], "Cannot import"),
        (["verify", "tests.support.loaders:sampled"], "takes no argument"),
        (["verify", "tests.support.loaders:seeded", "--ranks", "0"], "at least 1 rank"),
        (["verify", "tests.support.loaders:seeded", "--resume-ranks", "0"], "at least 1 rank"),
        (["verify-script", __file__], "--resume-args"),
        (["verify-script", "--resume-args", "--resume", "nowhere.py"], "no script"),
        (["verify-script", "--resume-args", "'unclosed", __file__], "cannot be split"),
        (["verify-script", "--resume-args", "", "--steps", "0", __file__], "must be positive"),
        (["verify-script", "--resume-args", "", "sh", __file__], "is a command"),
        (["run", "-m", "nowhere"], "no module"),
        (["inspect", "nowhere"], "not a folder"),
        (["run"], "needs a script"),
        (["run", "nowhere.py"], "no script"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert said in capsys.readouterr().err


def test_a_target_that_returns_no_loader_is_wrong_usage():
    with pytest.raises(ValueError, match="returned a list"):
        verify(lambda: [1])


def test_verify_from_a_shell_finds_an_order_that_depends_on_string_hashes(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.utils.data import DataLoader\n"
        "def loader():\n"
        "    return DataLoader(list({str(number) for number in range(200)}), 2)\n"
    )
    result = command("-m", "accelerate_dl_patch", "verify", "mine:loader", "--json", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert json.loads(result.stdout)["first_difference"]["batch"] == 4
