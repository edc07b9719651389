"""One interface of operators with three implementations: reference, cpu and cuda."""
