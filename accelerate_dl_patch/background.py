"""A thread that works for one pass over a loader, while the script trains."""

import threading
from collections.abc import Callable
from multiprocessing.util import Finalize

# Seconds. A thread ends within milliseconds unless it waits for a late rank, and the script must not wait for that.
_PATIENCE = 0.5


class Background:
    """Runs `work` at once. `interrupt` makes it return, if it has not by the time that the process exits.

    A thread that is inside torch when the interpreter shuts down aborts the process.
    """

    def __init__(self, name: str, work: Callable[[], None], interrupt: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=(work,), name=f"accelerate_dl_patch {name}", daemon=True)
        # Unlike `atexit`, this also runs in ranks that `multiprocessing` has started, and never in a forked child.
        self._at_exit = Finalize(None, self._end, args=(interrupt,), exitpriority=100)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            self._at_exit.cancel()

    def _end(self, interrupt: Callable[[], None]) -> None:
        interrupt()
        self.let_finish()

    def join(self) -> None:
        self._thread.join()

    def let_finish(self) -> None:
        """Give the thread a moment. If it needs longer, it ends by itself later."""
        if self._thread is not threading.current_thread():  # The garbage collector may close a pass in any thread.
            self._thread.join(_PATIENCE)
