"""`verify` and `verify-script`: does a resumed run train on the batches that it would have had?

Both start local ranks twice, trace the steps of each rank, and compare the traces. `verify` puts the user's loader into
a loop that is known to be right. But a script's own loop decides as much: what it skips, and in which epoch it goes on.
So `verify-script` runs the script itself, and only watches.

    Both:
    launch.py      starting the ranks of one run, and ending them
    trace.py       what a rank has done, and the first step at which two runs differ
    checksums.py   what stands in for a batch in a trace
    report.py      what the commands print

    `verify`:
    loader.py      its two runs, and its advice
    loop.py        inside a rank: the training loop
    resize.py      counting samples after a resume on another number of ranks

    `verify-script`:
    script.py      its two runs, and whether they can be compared at all
    watch.py       inside a rank: seeing what the script does, and stopping it before it changes a checkpoint
    causes.py      the likely cause of a difference
"""
