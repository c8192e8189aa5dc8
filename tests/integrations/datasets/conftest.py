import datasets
import pytest

from accelerate_dl_patch.integrations.datasets.seeking import arrow


@pytest.fixture
def quick_and_offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    monkeypatch.setattr("accelerate_dl_patch.messages._warned", set())
    monkeypatch.setattr(arrow, "_SPACING", 0)  # The files are tiny.
