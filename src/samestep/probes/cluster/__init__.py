"""Stand-ins for a cluster's programs, which run a job's tasks on this machine and submit nothing."""
