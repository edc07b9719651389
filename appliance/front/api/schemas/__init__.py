"""The bodies that the routes accept. In all of them, null means absent."""
