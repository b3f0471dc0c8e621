"""Trains a behaviour policy online with PPO, and saves it at several stages."""

from experiments.cli import Command

command = Command("behaviour", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
