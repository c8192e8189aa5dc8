from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("", "import math").after("import traceback")
    fetch = "DataLoaderDispatcher._fetch_batches"
    report = """
        except Exception:
            self._broadcast_error()
            raise
    """
    source.at(fetch, "= concatenate(", which=(2, 2)).wrap("try:", report)
    source.at(fetch, "try:", which=(1, 3)).after(report)
    for remaining in (2, 1):
        source.at(fetch, "broadcast_object_list(", which=(1, remaining)).replace("self._broadcast_info(batch_info)")
    source.at(fetch).before("""
        def _broadcast_error(self):
            "Sends the error that process 0 is handling in place of the batch description that the others wait for."
            # As text, because the error itself may not survive pickling.
            error = RuntimeError(f"Process 0 failed to fetch a batch:\\n\\n{traceback.format_exc()}")
            broadcast_object_list([error, True])

        def _broadcast_info(self, batch_info):
            "Shares process 0's `batch_info` in place, or raises the error that it sent instead."
            broadcast_object_list(batch_info)
            if isinstance(batch_info[0], RuntimeError):
                raise batch_info[0]
    """)
