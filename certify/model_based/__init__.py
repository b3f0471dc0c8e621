"""The nested certificate, computed inside a learned dynamics ensemble."""
