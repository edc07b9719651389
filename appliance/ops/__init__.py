"""The decoder's operators, with a reference, a CPU and a CUDA implementation."""
