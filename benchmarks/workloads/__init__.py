"""A workload is a function that takes a `Stage`, checks its own result, and returns its figures."""
