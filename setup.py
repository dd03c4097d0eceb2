"""Builds the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import copy
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    "neon": ["-march=armv8.2-a+dotprod"],
}
BUILDS = {"x86_64": ["avx2", "avx512", "avx512_vnni", "avx512_bf16"], "aarch64": ["neon"]}

FLAGS = ["-std=c++17", "-O2", "-g0", "-pthread", "-fno-strict-aliasing", "-fvisibility=hidden"]
FLAGS += ["-ffp-contract=off"]  # or an expression could round differently in two of its copies
FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12 warns of its AVX-512 headers

kernels = [
    Extension(
        f"npu.backends.cpu._{name}",
        sources=["npu/backends/cpu/kernels/module.cpp"],
        depends=sorted(glob("npu/backends/cpu/kernels/*.h")),
        define_macros=[("MODULE", f"_{name}")],
        # CPython's own flags include -fwrapv, which keeps index arithmetic inside the inner loops.
        extra_compile_args=[*FLAGS, "-fno-wrapv", *INSTRUCTION_SETS[name]],
        extra_link_args=["-pthread"],
        optional=True,  # without a compiler the install goes on, and the torch back end runs
    )
    for name in BUILDS.get(platform.machine(), [])
]


class BuildAllAtOnce(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or len(self.extensions)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        # They share their source, so in one folder they would share an object file too.
        own = copy.copy(self)
        own.build_temp = f"{self.build_temp}/{ext.name}"
        build_ext.build_extension(own, ext)


setup(
    ext_modules=kernels if platform.system() == "Linux" else [],
    cmdclass={"build_ext": BuildAllAtOnce},
)
