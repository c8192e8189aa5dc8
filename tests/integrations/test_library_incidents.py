"""Other libraries' loaders on a bad day."""

import multiprocessing
import subprocess
import time

import pytest
from torch.utils.data import DataLoader

from tests.support import library_data as make
from tests.support.faults import Faults, trained_on, without_pauses
from tests.support.harness import alone, make_accelerator, messages
from tests.support.libraries import BATCH, SIZE, cases, needs_libraries

pytestmark = needs_libraries

WITH_WORKERS = {"energon": make.energon, "mosaic": make.mosaic, "litdata": make.litdata, "webloader": make.webdataset}


@pytest.mark.parametrize("name", cases(WITH_WORKERS, thorough=["energon", "mosaic"]))
def test_their_workers_outlive_a_notice(name, root):
    def run():
        seen = []
        with messages() as heard:
            for step, batch in enumerate(make_accelerator().prepare(WITH_WORKERS[name](root, BATCH, 2))):
                seen += make.ids_in(batch)
                if step == 3:
                    workers = [each.pid for each in multiprocessing.active_children() if each.daemon]
                    subprocess.run(["sh", "-c", f"kill {' '.join(map(str, workers))}"], check=True)
                    time.sleep(0.2)
        return sorted(seen), [line for line in heard if "retry" in line]

    assert alone(run) == (list(range(SIZE)), [])


def webdataset(root, faults, workers):
    import webdataset as wds

    from tests.support.webdataset_cases import augmented

    urls = sorted(map(str, (root / "tars").glob("part-*.tar")))
    samples = wds.WebDataset(urls, shardshuffle=False).compose(wds.detshuffle(6, 3))
    data = samples.map(lambda sample: augmented({"cls": faults(int(sample["txt"]))}))
    return DataLoader(data, BATCH, num_workers=workers)


def nodes(root, faults, workers):
    return make.nodes(SIZE, BATCH, workers, read=lambda index: {"id": faults(index)})


@pytest.mark.parametrize(
    ("loader", "workers", "how"),
    [
        (webdataset, 0, "drops"),
        (webdataset, 2, "drops"),
        (webdataset, 2, "dies"),
        (nodes, 0, "drops"),
        (nodes, 2, "drops"),
    ],
)
def test_a_passing_fault_changes_no_batch_and_no_draw(loader, workers, how, root, tmp_path):
    def run(faults):
        without_pauses()
        return trained_on(lambda: loader(root, faults, workers))

    faults = Faults(tmp_path, [53, 68], how)
    assert alone(run, faults) == alone(run, Faults(tmp_path))
    assert faults.count == 2
