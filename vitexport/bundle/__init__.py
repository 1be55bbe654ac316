"""The records in bundle.json, and reading and atomically writing the folder."""
