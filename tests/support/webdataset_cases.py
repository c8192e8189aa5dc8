"""Tar shards, and WebDataset pipelines over them. The script that wrote the old checkpoints imports this too."""

import io
import random
import tarfile

import numpy as np
import torch
import webdataset as wds
from torch.utils.data import DataLoader

SHARD_SIZES = (13, 5, 9, 16, 7, 11)  # uneven, so that workers and ranks run out at different times


def write_shards(folder, sizes=SHARD_SIZES, payload=10, mode="w", suffix="tar"):
    """Some samples have long names, which take extra headers, and some have members that are no part of a sample."""
    folder.mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        with tarfile.open(folder / f"{shard}.{suffix}", mode) as archive:
            for number in range(10_000 * shard, 10_000 * shard + size):
                key = f"{'long/' * 30 * (number % 4 == 1)}{number}"
                members = {f"{key}.cls": str(number).encode(), f"{key}.bin": bytes(payload)}
                if number % 5 == 2:
                    members |= {"__meta__/about.txt": b"-", "README": b"-"}
                for name, content in members.items():
                    header = tarfile.TarInfo(name)
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
    return [str(folder / f"{shard}.{suffix}") for shard in range(len(sizes))]


def samples(urls, **options):
    return wds.WebDataset(urls, **{"shardshuffle": False, "nodesplitter": wds.split_by_node} | options)


def numbered(sample):
    return {"id": int(sample["cls"])}


def augmented(sample):
    return {"id": int(sample["cls"]), "noise": random.random() + np.random.rand() + torch.rand(()).item()}


def jittered(batch):
    return batch | {"jitter": torch.rand(len(batch["id"]))}


def describe(batch):
    return {key: value.tolist() for key, value in sorted(batch.items()) if key != "__key__"}


def shuffled(urls, **options):
    data = samples(urls, shardshuffle=4, detshuffle=True, seed=3).compose(wds.detshuffle(8, 3, seed=1))
    return DataLoader(data.map(augmented), 4, **options)


def batched(urls, **options):
    data = samples(urls, shardshuffle=4, seed=3).decode(only="cls").shuffle(6, rng=random.Random(2))
    data = data.map(augmented).rsample(0.9).batched(4).map(jittered)
    return wds.WebLoader(data, batch_size=None, **options).map(jittered)


def resampled(urls, **options):
    data = wds.DataPipeline(
        wds.ResampledShards(urls, deterministic=True),
        wds.tarfile_to_samples(),
        wds.shuffle(5, seed=1),
        wds.select(lambda sample: int(sample["cls"]) % 7),
        wds.detshuffle(4),
        wds.map(augmented),
    )
    return DataLoader(data.with_epoch(22), 4, drop_last=True, **options)


def repeated(urls, **options):
    data = samples(urls[:4]).compose(wds.detshuffle(5)).map(augmented).repeat(2)
    return wds.WebLoader(data, batch_size=12, generator=torch.Generator().manual_seed(1), **options).with_epoch(13)
