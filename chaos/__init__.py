"""Fault injection against real servers. docs/faults.md says what it shows and how to run it."""
