"""The threat model, the certified objectives, and the worst case under attack."""
