"""One matcher a file. Each defines `FUSION`, and is named in `FUSIONS` of `lists/_lists.py`."""
