"""What the tests of Energon, Mosaic, LitData and WebDataset share. `nox -s libraries` installs those."""

import pytest

SIZE, BATCH = 72, 3
needs_libraries = [pytest.mark.libraries, pytest.mark.usefixtures("root", "forget_killed_ranks")]
# Mosaic's processes find each other through shared memory with fixed names, so its tests take turns.
in_turn = pytest.mark.xdist_group("mosaic")


def cases(names, thorough=()):
    """A test's parameters. Those that are `thorough` are left out of `.ci/run`."""

    def marks(name):
        if "mosaic" in name:
            yield in_turn
        if name in thorough:
            yield pytest.mark.thorough

    return [pytest.param(name, marks=list(marks(name))) for name in names]


def saver(folder, *cuts):
    return lambda accelerator, cut: cut in cuts and accelerator.save_state(folder / str(cut))
