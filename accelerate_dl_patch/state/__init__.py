"""Capturing what changes while data is read, so that a resume can put it back.

rng.py          the global random generators
generators.py   the generators that objects keep, and the table of their types
attributes.py   the other attributes of a sampler, a stream or a collator, through passes, saves and loads
values.py       one such attribute: measuring it, and who has changed it
changes.py      which of the changed attributes can be saved
handles.py      files and connections, which cannot
declared.py     an object's own `state_dict`
effects.py      all that reading one batch changes, besides the dataset's own state
snapshot.py     a copy that nothing can change afterwards
walk.py         finding the objects that another is made of
"""
