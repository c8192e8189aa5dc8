"""Small datasets in the formats of the outside libraries, and loaders over them."""

import io
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from tests.support.harness import rank, world_size

sys.modules.setdefault("streaming.vision", types.ModuleType("streaming.vision"))  # It would import torchvision.


def write_all(root, size, shards=6, tokens=0):
    """Each sample is its number and, if asked for, that many token ids."""
    from litdata.streaming import Cache
    from streaming import MDSWriter

    table = np.random.default_rng(0).integers(50_000, size=(size, tokens), dtype=np.int32)
    rows = [{"id": index} | ({"tokens": table[index]} if tokens else {}) for index in range(size)]
    (root / "tars").mkdir(parents=True)
    table.tofile(root / "tokens.bin")
    for shard in range(shards):
        with tarfile.open(root / "tars" / f"part-{shard}.tar", "w") as tar:
            for index in range(shard * size // shards, (shard + 1) * size // shards):
                for suffix, content in (("txt", str(index).encode()), ("bin", table[index].tobytes())):
                    member = tarfile.TarInfo(f"{index:06}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    prepare = ["prepare", str(root / "tars"), "--non-interactive", "--split-ratio=1,0,0", "--sample-type=TextSample"]
    energon = Path(sys.executable).with_name("energon")
    subprocess.run([energon, *prepare, '--field-map={"text":"txt"}'], check=True, capture_output=True, timeout=120)
    columns = {"id": "int"} | ({"tokens": f"ndarray:int32:{tokens}"} if tokens else {})
    with MDSWriter(out=str(root / "mds"), columns=columns, size_limit=max(size * (3 + tokens), 256)) as writer:
        for row in rows:
            writer.write(row)
    (root / "lit").mkdir()
    cache = Cache(str(root / "lit"), chunk_size=size // shards)
    for index, row in enumerate(rows):
        cache[index] = row
    cache.done()
    cache.merge()


def energon(root, batch, workers, savable=True, endless=False, single_rank=False, **options):
    from megatron.energon import WorkerConfig, get_loader, get_savable_loader, get_train_dataset

    place = {"rank": 0, "world_size": 1} if single_rank else {"rank": rank(), "world_size": world_size()}
    dataset = get_train_dataset(
        root / "tars",
        batch_size=batch,
        shuffle_buffer_size=5,
        max_samples_per_sequence=None,
        worker_config=WorkerConfig(**place, num_workers=workers),
        repeat=endless,
    )
    return (get_savable_loader if savable else get_loader)(dataset, watchdog_timeout_seconds=None, **options)


def mosaic(root, batch, workers, own_loader=True, **options):
    from streaming import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(local=str(root / "mds"), batch_size=batch, shuffle=True, num_canonical_nodes=2)
    return (StreamingDataLoader if own_loader else DataLoader)(
        dataset, batch_size=batch, num_workers=workers, **options
    )


def litdata(root, batch, workers, own_loader=True, **options):
    from litdata import StreamingDataLoader, StreamingDataset

    dataset = StreamingDataset(str(root / "lit"), shuffle=True, drop_last=True)
    return (StreamingDataLoader if own_loader else DataLoader)(
        dataset, batch_size=batch, num_workers=workers, **options
    )


def litdata_combined(root, batch, workers, own_loader=True, mix=(), transform=None, **options):
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset

    shared = {"shuffle": True, "drop_last": True, "transform": transform}
    dataset = CombinedStreamingDataset(
        [StreamingDataset(str(root / "lit"), seed=s, **shared) for s in (1, 2)], **dict(mix)
    )
    return (StreamingDataLoader if own_loader else DataLoader)(
        dataset, batch_size=batch, num_workers=workers, **options
    )


def _decoded(sample):
    return {"id": int(sample["txt"])} | ({"tokens": np.frombuffer(sample["bin"], np.int32)} if sample["bin"] else {})


def webdataset(root, batch, workers, own_loader=True, **options):
    import webdataset as wds

    urls = sorted(map(str, (root / "tars").glob("part-*.tar")))
    dataset = wds.WebDataset(urls, shardshuffle=False, nodesplitter=wds.split_by_node, empty_check=False).map(_decoded)
    return (wds.WebLoader if own_loader else DataLoader)(dataset, batch_size=batch, num_workers=workers, **options)


def nodes(size, batch, workers, read=lambda index: {"id": index}):
    from torch.utils.data import DistributedSampler, default_collate
    from torchdata import nodes as tn

    indices = tn.SamplerWrapper(DistributedSampler(range(size), world_size(), rank()))
    rows = tn.Batcher(tn.Mapper(indices, read), batch, drop_last=False)
    return tn.Loader(tn.ParallelMapper(rows, default_collate, num_workers=workers))


def ids_in(batch):
    return [int(text) for text in batch.text] if hasattr(batch, "text") else batch["id"].tolist()
