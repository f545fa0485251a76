"""What every workload runs on: servers, processes, and the journal of what ran when."""
