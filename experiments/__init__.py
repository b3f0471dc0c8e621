"""The commands. Only this package parses flags, prints results and selects devices."""
