"""An exception on its way to the other ranks."""

import pickle
import traceback
from contextlib import suppress
from typing import NoReturn

from ..errors import RankError


class Failure:
    def __init__(self, error: BaseException, rank: int) -> None:
        self._summary = f"{type(error).__name__} on rank {rank}: {error}"
        self._trace = f"raised on rank {rank}:\n{''.join(traceback.format_exception(error))}"
        self._pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
            if str(pickle.loads(pickled)) == str(error):
                self._pickled = pickled

    def reraise(self) -> NoReturn:
        """With the original type where that survives pickling, so that one `except` clause serves all ranks."""
        error: BaseException = RankError(self._summary)
        with suppress(Exception):
            error = pickle.loads(self._pickled)
        raise error from RankError(self._trace)
