"""GPU kernels in Triton. The build compiles them, and the server loads only the cubins.

Importing this package makes `import triton` find the pinned release.
"""

import sys

from csrc.cuda.find_triton import find_triton

if (_folder := str(find_triton())) not in sys.path:
    sys.path.insert(0, _folder)
