"""Two small CUDA kernels that make trouble for ours."""

import ctypes
from functools import cache

import pytest
import torch

SOURCE = rb"""
__device__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}

extern "C" __global__ void late_copy(int* to, const int* from, int words) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  spin(20000);
  for (int i = threadIdx.x; i < words; i += blockDim.x) to[i] = from[i];
}

extern "C" __global__ void hold(int cycles) { spin(cycles); }
"""


def driver():
    return pytest.importorskip("cuda.bindings.driver")


def checked(result):
    """Unpacks the (status, value) that cuda.bindings returns."""
    status, *values = result
    assert int(status) == 0, status
    return values[0] if values else None


def compile_source(major, minor):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE, b"helper_kernels.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{major}{minor}".encode()]))
    cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return bytes(cubin)


@cache
def _kernels():
    module = checked(driver().cuModuleLoadData(compile_source(*torch.cuda.get_device_capability())))
    names = (b"late_copy", b"hold")
    return {name: checked(driver().cuModuleGetFunction(module, name)) for name in names}


def _launch(name, blocks, shared_bytes, values, types):
    stream = driver().CUstream(torch.cuda.current_stream().cuda_stream)
    shape = (blocks, 1, 1, 1024, 1, 1, shared_bytes)
    checked(driver().cuLaunchKernel(_kernels()[name], *shape, stream, (values, types), 0))


def late_copy(to, source):
    """Lets the next kernel start at once, and writes `to` only about 10 µs later."""
    values = (to.data_ptr(), source.data_ptr(), to.nbytes // 4)
    _launch(b"late_copy", 1, 0, values, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int))


def hold_sms(count, cycles):
    """Takes 1024 threads and 48 KiB of shared memory on each of about `count` SMs."""
    _launch(b"hold", count, 48 * 1024, (cycles,), (ctypes.c_int,))
