"""Token merging: later blocks work on fewer tokens. It is faster, and not exact.

`blocks` finds where it can be done, and `rewiring` makes the rest of the graph follow. There are two ways to
choose what merges: `tome`, a few pairs in every block, and `schedule`, many tokens in a few blocks.
"""
