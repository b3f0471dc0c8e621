"""Function classes for Q, and the tests of where a dataset supports them."""
