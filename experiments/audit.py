"""Tests certificates against observation attacks in a simulator."""

from experiments.cli import Command

command = Command("audit", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
