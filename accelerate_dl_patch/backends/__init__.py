"""What large jobs put around a loader, a file for each: other checkpoint formats, wrappers and devices.

None of these libraries is imported until the script has imported it. `patching/table.py` says where each file hooks in.
"""
