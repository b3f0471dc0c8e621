"""The calibration suite, which compares offline bounds with simulated or exact values."""
