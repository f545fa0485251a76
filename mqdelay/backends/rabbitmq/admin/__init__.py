"""Counts, dead letters, retiring a group, and the doctor's checks."""
