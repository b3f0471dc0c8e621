"""Evaluates a policy in a simulator, with or without an attack on its observations."""

from experiments.cli import Command

command = Command("evaluate", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
