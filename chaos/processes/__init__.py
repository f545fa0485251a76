"""The programs that faults are aimed at. They use mqdelay as any service would, by its public names."""
