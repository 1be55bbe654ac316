"""Drift, the gates on it, and timing."""
