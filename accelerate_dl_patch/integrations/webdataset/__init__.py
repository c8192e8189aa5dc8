"""WebDataset, in a `WebLoader` or a plain `DataLoader`.

A WebDataset is a chain of generators, so it has no state to save. Where we know every stage, we run the same chain
with three stages replaced by ones that can say where they are: the shard list, the tar reader and the shuffle. All
other stages are the library's own. Any other pipeline is iterated as it is, and replayed at a resume.

From the outside in:

    adapter.py     what the rest of the patch sees, and whether a pipeline gives each rank its own shards
    plan.py        which pipelines we know
    resizing.py    which samples a rank has yet to hand out, and reading those with other ranks, workers or batch sizes
    loading.py     the training process's side: starting workers, and collecting their states
    worker.py      one worker's batches, with a state every few of them; `repeat` and `with_epoch`
    sweep.py       one run through the stages, and its shuffle buffers
    shards.py      the order of the shards
    tar.py         samples and their byte offsets
    user_code.py   noticing that a function of the script has state of its own
    state.py       the records that a checkpoint holds
"""
