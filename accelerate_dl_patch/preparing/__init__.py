"""`accelerator.prepare` for a loader: whether its data is split by rank already, and one order on all ranks.

prepare.py     the replacement of `prepare_data_loader`
library.py     what an integration tells it about its datasets
sharding.py    splits that show or are declared, and the public `shard`
own_split.py   splits that the script has made in a way of its own
one_order.py   giving all ranks the shuffle of rank 0
evidence.py    what a dataset's attributes and code suggest
probe.py       reading its first samples in another process
"""
