"""LitData, in its own `StreamingDataLoader` or in a plain `DataLoader`.

A single dataset's state is an epoch and a number of samples. We build it from the count of batches that were handed
out, because the loader's own `state_dict` includes those that were read ahead.

    adapters.py    one for `StreamingDataLoader`, and one for a LitData dataset in a `DataLoader`
    datasets.py    the parts of a dataset, and their states
    mix.py         datasets that mix others
"""
