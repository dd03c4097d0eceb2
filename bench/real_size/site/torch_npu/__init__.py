"""What `import torch_npu` finds in a server that `bench.real_size` starts."""

from bench.real_size import runtime

__version__ = "stand-in"

runtime.install()
