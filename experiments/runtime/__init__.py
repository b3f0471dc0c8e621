"""Inputs, outputs, caches and devices that the commands share."""
