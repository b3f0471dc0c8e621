"""Importance sampling estimators, and their confidence limits."""
