"""The HTTP surface: the gate, and a schema and a route for each endpoint."""
