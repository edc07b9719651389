"""What the tests of the CPU kernels need to know about each build."""

import re


def rounds_activations(build, case, seed):
    """Returns whether a case's matrices take int8 or bfloat16 activations in place of float32."""
    if "fp8" in case:
        return build == "avx512_bf16"
    has_bfloat16_weights = seed % 2 == 0
    return bool(re.search("int|fp4", case)) or (has_bfloat16_weights and "_" in build)
