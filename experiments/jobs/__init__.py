"""Each command's implementation. It is imported lazily, so that config errors appear at once."""
