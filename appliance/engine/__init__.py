"""What runs when, and where its cache lives. Imports no torch."""
