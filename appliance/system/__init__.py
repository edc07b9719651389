"""Linux plumbing for a process: its set-up, its resource limits and its sandbox."""
