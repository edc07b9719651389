"""The bodies that the routes accept. In all of them, null is the same as an absent field."""
