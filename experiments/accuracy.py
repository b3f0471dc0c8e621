"""Compares offline estimators with the simulated value, on newly collected datasets."""

from experiments.cli import Command

command = Command("accuracy", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
