"""WebDataset, in a `WebLoader` or a plain `DataLoader`.

A WebDataset is a chain of generators, so it has no state to save. Where we know every stage, we run the same chain
with three stages replaced by ones that can say where they are: the shard list, the tar reader and the shuffle. All
other stages are the library's own. Any other pipeline is iterated as it is, and replayed at a resume.

From the outside in:

    adapter.py     what the rest of the patch sees
    splitting.py   whether a pipeline gives each rank its own shards
    plan.py        which pipelines we know
    loading.py     the training process's side: starting workers, and collecting their states
    ledger.py      which samples a rank has yet to hand out
    resizing.py    reading those with other ranks, workers or batch sizes
    guests.py      keeping every batch when only the number of workers changes
    worker.py      one worker's batches, with a state every few of them
    repeats.py     `repeat` and `with_epoch`
    sweep.py       one run through the stages
    shards.py      the order of the shards
    tar.py         samples and their byte offsets
    shuffle.py     the shuffle buffer
    user_code.py   noticing that a function of the script has state of its own
    state.py       the records that a checkpoint holds
"""
