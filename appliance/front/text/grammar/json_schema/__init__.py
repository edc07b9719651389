"""Turns a JSON schema into the rules of a grammar, and checks what those rules leave out.

`keywords` reads the schema, `normal_form` unfolds it into alternatives, `value_graph` drops the
dead ends, and `values` writes the rules. `check` judges the finished reply.
"""
