"""The structured log and the Prometheus metrics."""
