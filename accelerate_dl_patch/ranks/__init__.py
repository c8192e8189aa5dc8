"""Turning the batches of a source into steps that all ranks take together.

The feeds:

    feed.py                   this rank's own batches, read one ahead
    dispatch.py, regroup.py   rank 0 reads for all
    split.py                  each rank reads a part of its own, of unknown length
    peers.py, identity.py     whether the other ranks are in the same pass over such data
    balance.py, lending.py    batches for a rank that has run out, after and before the ranks have met

How ranks talk:

    rendezvous.py, group.py   meeting the others, or learning that they are not coming
    board.py, progress.py     what each rank publishes about itself
    store.py                  the keys behind those
    relay.py, loads.py        notes for which nobody has to meet
    transport.py, wire.py     batches and files, over gloo
    channel.py                dispatched steps, which travel before they are asked for
    failure.py, metrics.py    exceptions, and `gather_for_metrics`
"""
