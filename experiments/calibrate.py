"""Compares offline bounds with true values, over a grid of datasets and policies."""

from experiments.cli import Command

command = Command("calibrate", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
