"""The other ways into mqdelay, for `interface_workloads`."""
