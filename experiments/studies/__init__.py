"""The studies of `experiments.reproduce`. Each returns JSON-serialisable rows."""
