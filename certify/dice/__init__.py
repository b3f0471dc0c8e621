"""The DICE estimators, and Algorithms 1-3 around them."""
