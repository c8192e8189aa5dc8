"""The errors and the warning. Users can catch or filter all but the last."""


class CheckpointError(RuntimeError):
    """A loader's position cannot be saved, or does not fit the loader it is loaded into."""


class LateMismatchError(CheckpointError):
    """A stream's state has turned out not to fit only as it was read. Users know it as a `CheckpointError`."""


class RankError(RuntimeError):
    """Another rank failed, left or never arrived."""


class PatchError(RuntimeError):
    """The installed Accelerate does not have the shape that the patch needs."""


class PatchWarning(UserWarning):
    """Something works, but not exactly or not at once."""


class IncompatibleError(Exception):
    """Inside the patch: why an epoch cannot go on at its position. `checkpoint/decide.py` says what follows from it.

    Its text completes "The checkpoint does not fit this loader: ...".
    """
