"""Offline RL agents. Each is a Learner that builds a Policy from its state."""
