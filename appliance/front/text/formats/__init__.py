"""The ways in which models write tool calls: for each, a parser and a grammar."""
