"""The life of the front process: listener, supervision, logs and metrics."""
