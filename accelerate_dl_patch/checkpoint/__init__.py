"""What a checkpoint holds of a loader, and what loading it means. Nothing here knows a loader or another rank.

position.py, layout.py, states.py   the records
decide.py                           whether a position fits a loader, and what to do with it
reshard/                            dealing an unfinished epoch to other ranks
stored.py, encoding.py, codecs.py   from records to values that load without running code, and back
files.py, samples.py                the files, and what may go into the one that is uploaded
migrate.py, stock.py                what older releases and stock have written
"""
