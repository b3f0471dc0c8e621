"""Reruns the experiments of the two source papers, and plots their figures."""

from experiments.cli import Command

command = Command("reproduce", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
