"""What the tests of Energon, Mosaic, LitData and WebDataset share. `nox -s libraries` installs those."""

import pytest

SIZE, BATCH = 72, 3
needs_libraries = [pytest.mark.libraries, pytest.mark.usefixtures("root", "forget_killed_ranks")]
# Mosaic's processes find each other through shared memory with fixed names, so its tests take turns.
in_turn = pytest.mark.xdist_group("mosaic")


def cases(names):
    return [pytest.param(name, marks=in_turn if "mosaic" in name else ()) for name in names]


def saver(folder, *cuts):
    return lambda accelerator, cut: cut in cuts and accelerator.save_state(folder / str(cut))
