"""The behaviour policies that generate the built-in datasets, and their online trainer."""
