from pathlib import Path

from anchors import Source

PROJECT = "accelerate"
FAILS_WITH = "Terminated|exited unexpectedly"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("", "import math").after("""
        import os
        import signal
        import threading
    """)
    source.at("", "from contextlib import").after("from functools import partial")
    source.at("prepare_data_loader").before('''
        def _exit_when_terminated_by(parent_pid: int):
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_pid:
                pass
            os._exit(0)


        def _init_worker_to_outlive_sigterm(worker_init_fn: Optional[Callable], worker_id: int):
            """
            If the training process handles SIGTERM, its workers leave the signal to it. They still exit when that
            process itself sends the signal, which is how it ends a worker that is stuck.
            """
            # A forked worker sees its parent's handler here, although PyTorch has replaced it below Python.
            if hasattr(signal, "sigwaitinfo") and callable(signal.getsignal(signal.SIGTERM)):
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                threading.Thread(target=_exit_when_terminated_by, args=(os.getppid(),), daemon=True).start()
            if worker_init_fn is not None:
                worker_init_fn(worker_id)
    ''')
    source.at("prepare_data_loader", "kwargs = {").after("""
        if kwargs["num_workers"] > 0:
            kwargs["worker_init_fn"] = partial(_init_worker_to_outlive_sigterm, kwargs["worker_init_fn"])
    """)
