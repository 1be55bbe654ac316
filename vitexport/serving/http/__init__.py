"""The HTTP server. Only `access` imports without the `serve` extra."""
