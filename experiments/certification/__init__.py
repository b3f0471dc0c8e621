"""Runs certificate methods as a config specifies, and ranks their results."""
