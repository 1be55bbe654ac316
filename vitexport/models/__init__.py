"""The only importer of torch: the registry, the families, checkpoints and tracing."""
