"""Turns a JSON schema into the rules of a grammar, and checks what those rules leave out.

`keywords` reads the schema, `normal_form` expands it into alternatives, `value_graph` drops those
that no value satisfies, and `values` writes the rules. `check` validates the finished reply.
"""
