"""Token merging: later blocks work on fewer tokens. It is faster, and not exact."""
