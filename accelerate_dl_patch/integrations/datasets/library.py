"""What `prepare` has to know about `datasets`: the script's calls of `shard`, and shuffles without a seed."""

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from ...preparing.evidence import Evidence
from ...preparing.library import Certainty, DatasetLibrary, OfRankZero, SplitSign
from ...sources.indexed.order import Samplers
from ...state.walk import SealedLibrary
from . import seeds, streams, tables

SEALED = SealedLibrary("datasets", data_module="datasets.arrow_dataset")


class DatasetsLibrary(DatasetLibrary):
    def split_sign(self, loader: DataLoader, world: int) -> SplitSign | None:
        if not tables.has_cut_into(world):
            return None
        reachable = Evidence.of_dataset(loader).objects
        if any(streams.is_hf_stream(each) or tables.is_hf_table(each) for each in reachable):
            return SplitSign("the script has called shard()", Certainty.CALLED)
        return None

    def share_shuffles(self, loader: DataLoader, is_split: bool, of_rank_zero: OfRankZero) -> None:
        dataset = loader.dataset
        if is_split and streams.node_count(dataset) == 1:  # Only `split_dataset_by_node` splits after the shuffle.
            return
        if isinstance(dataset, IterableDataset) and seeds.is_unseeded(dataset):
            seeds.with_seeds(dataset, of_rank_zero("seeds", seeds.seeds_of(dataset)))
        # Any other sampler may know something about each row, such as its weight.
        if tables.may_be_unseeded(dataset) and type(Samplers(loader).innermost) in (RandomSampler, SequentialSampler):
            tables.reorder(dataset, of_rank_zero("rows", tables.row_order(dataset)))
