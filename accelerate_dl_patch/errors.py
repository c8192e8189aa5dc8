"""The errors and the warning that users can catch or filter."""


class CheckpointError(RuntimeError):
    """A loader's position cannot be saved, or does not fit the loader it is loaded into."""


class RankError(RuntimeError):
    """Another rank failed, left or never arrived."""


class PatchError(RuntimeError):
    """The installed Accelerate does not have the shape that the patch needs."""


class PatchWarning(UserWarning):
    """Something works, but not exactly or not at once."""
