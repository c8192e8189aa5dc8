"""`verify-script`: does a whole training script resume on the batches that it would have had?

`verify` tests a loader inside a loop that is known to be right. But the script's own loop decides as much: what it
skips, and in which epoch it goes on. So this command runs the script itself, twice, and only watches.

    runs.py      the two runs, and whether they can be compared at all
    launch.py    starting the ranks of one run, and ending them
    watch.py     inside a rank: seeing what the script does, and holding it before it changes a checkpoint
    trace.py     what a rank has seen, and how that reaches the command
    compare.py   the first step that differs, and its likely cause
    verdict.py   the report
"""
