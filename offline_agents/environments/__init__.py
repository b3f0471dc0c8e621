"""Batched Gymnasium environments, and the rollout loop."""
