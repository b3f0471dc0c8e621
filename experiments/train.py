"""Trains an offline agent, a denoiser or a dynamics ensemble on a dataset."""

from experiments.cli import Command

command = Command("train", __doc__)
run = command.run

if __name__ == "__main__":
    command.main()
