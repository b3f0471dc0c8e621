"""Certifies a smoothed policy from a dataset."""

from experiments.cli import Command

command = Command("certify", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
