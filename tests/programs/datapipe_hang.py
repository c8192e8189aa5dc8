"""On Accelerate 0.20.3, only rank 0 creates a dispatcher's iterator, and a DataPipe's waits for the others."""

import accelerate
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from tests import conftest  # noqa: F401
from tests.support.harness import make_accelerator, on_ranks, outcome


def doubled(number):
    return 2 * number


def two_epochs():
    accelerator = make_accelerator()
    loader = accelerator.prepare(DataLoader(IterableWrapper(range(21)).shuffle().map(doubled), 4, shuffle=True))
    return [[sample for batch in loader for sample in accelerator.gather_for_metrics(batch).tolist()] for _ in range(2)]


if __name__ == "__main__":
    stock = outcome(lambda: on_ranks(2, two_epochs, patched=False, timeout=10))
    print(f"accelerate {accelerate.__version__}, stock:   {stock}")
    first, second = on_ranks(2, two_epochs, timeout=10)[0]
    print(f"accelerate {accelerate.__version__}, patched: {first}, {second}")
    assert "gave no answer" in stock
    assert sorted(first) == sorted(second) == list(range(0, 42, 2))
    assert first != second
