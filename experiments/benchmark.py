"""Times every feature, and compares the inner loops with peer libraries."""

from experiments.cli import Command

command = Command("benchmark", __doc__, uses_compilation_cache=False)  # to measure compile times
run = command.run

if __name__ == "__main__":
    command.main()
