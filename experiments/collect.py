"""Collects a dataset in a Gymnasium environment, under a mixture of behaviour policies."""

from experiments.cli import Command

command = Command("collect", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
