"""Running a call both whole and in chunks, to find out whether cutting it changes the result. Private.

`checker.py` is the way in for `check=True`, and `verification.py` for `verify`. Both compare the runs of a
`Trial`.
"""
