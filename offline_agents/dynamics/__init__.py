"""An ensemble of learned transition, reward and termination models."""
