"""Token merging: later blocks work on fewer tokens. It is faster, and not exact.

`blocks` finds where it can be done, `schedule` what merges, and `rewiring` makes the graph follow.
"""
