"""Going on in mid-epoch with a `datasets` pipeline that has been edited since the checkpoint.

A stream's state mirrors its tree of steps, so it fits no other tree. Each state therefore comes with an *outline* of
its tree. If the present one differs, the two are paired step by step, and the state is carried over: each source keeps
its place, and the rows that were on their way from there are taken out and fed to the new steps.

    outline.py    a tree of steps as plain data
    pairing.py    which old step is which new one, what has changed, and what cannot change
    checks.py     what a load can tell before any reading
    former.py     building the old tree again, from the new one's parts
    emptying.py   taking out the rows that an old step holds
    carrying.py   from the old tree's state to the new tree's
    carried.py    the step that joins the old to the new
"""
