"""The samples of a `datasets` stream that cannot be decoded, mapped or filtered.

guards.py     catching their errors inside the steps, whose generators would end with them
places.py     finding a sample's file and row
    fields.py     what a sample holds, by which it is recognised
"""
