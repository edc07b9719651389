"""The layers that a residual block can hold, each written once in terms of `Ops`."""
