"""Summarises a dataset and, given a policy, how well the dataset covers its actions."""

from experiments.cli import Command

command = Command("describe", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
