from pathlib import Path

from anchors import Source

PROJECT = "accelerate"


def edit(tree: Path) -> None:
    source = Source(tree / "src/accelerate/data_loader.py")
    source.at("skip_first_batches", "= SkipBatchSampler(").before("""
        if isinstance(dataloader, DataLoaderDispatcher) and not (dataloader.split_batches or dataloader.submesh_tp):
            # Each step of the dispatcher takes one batch per process from this sampler.
            num_batches *= dataloader.state.num_processes
    """)
    source.at("SkipBatchSampler.__len__", "return").replace("return max(self.total_length - self.skip_batches, 0)")
    source.at("DataLoaderDispatcher.__iter__", "= self._fetch_batches(", which=(1, 2)).after("""
        if next_batch_info[0] is None and isinstance(self.batch_sampler, SkipBatchSampler):
            # Every step of this epoch was skipped.
            self.end()
            return
    """)
