"""The loaders that users iterate.

base.py, shard.py, dispatcher.py   the classes, and their loop
core.py                            one loader's source and position, for the rest of the patch
passes.py                          one `for` loop: getting to its first step
progress.py                        the epoch, and which pass a checkpoint describes
spread.py                          which feed a pass gets
observer.py, sites.py              what the script is seen to do, and where
resume.py, loaded.py, counts.py    where a pass starts after a load
stand_ins.py, detours.py           what a pass on trial hands out, and undoing one
waits.py                           the time waited for batches
resume_check.py                    warning of a resume that has gone wrong
skip.py, joining.py                `skip_first_batches` and `join_uneven_inputs`
new_options.py                     options that a newer Accelerate has
"""
