"""Saving at a chosen step, and changing what was saved."""

from tests.support.harness import (
    rank,
)


def save_at(folder, wanted):
    return lambda accelerator, cut: cut == wanted and accelerator.save_state(folder)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


CUT = (1, 2)


def saving(where, savers=(0, 1), cut=CUT):
    return lambda accelerator, at: at == cut and rank() in savers and accelerator.save_state(where())
