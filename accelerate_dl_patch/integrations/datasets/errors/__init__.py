"""The samples of a `datasets` stream that cannot be decoded, mapped or filtered.

An error ends a step's generator, so it has to be caught inside the step:

    functions.py  in a `map` or a `filter`
    decoding.py   in decoding
    gaps.py       leaving the sample out
    places.py     finding its file and row
    fields.py     what it holds, by which it is recognised
"""
