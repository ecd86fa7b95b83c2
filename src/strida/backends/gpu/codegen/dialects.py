"""All that differs between CUDA C and OpenCL C."""

from typing import NamedTuple

THREADS = 256  # In every block, or work-group.
KERNEL_NAME = "strida_kernel"


class Dialect(NamedTuple):
    prelude: str  # It defines the types and the capitalised words that the printer uses.
    float32_suffix: str  # Of the maths library's functions.
    most_parameter_bytes: int


CUDA = Dialect(
    f"""\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
#pragma nv_diag_suppress declared_but_not_referenced, set_but_not_used
// Without a second bound, the compiler spills registers to fit more blocks on a multiprocessor.
#define KERNEL extern "C" __global__ void __launch_bounds__({THREADS}, RESIDENT_BLOCKS)
#define GLOBAL
#define SHARED
#define PRIVATE
#define SHARED_ARRAY __shared__
#define ALIGNED(bytes) __align__(bytes)
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER() __syncthreads()
#define ATOMIC_MAX atomicMax
#define F32_OF_BITS __uint_as_float
#define BITS_OF_F32 __float_as_uint
#define F64_OF_BITS __longlong_as_double
#define BITS_OF_F64 __double_as_longlong
__device__ inline f32 widen_half(u16 bits) {{
  f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x;
}}
__device__ inline u16 round_to_half(f32 x) {{
  u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
}}""",
    "f",
    4096,
)

OPENCL = Dialect(
    f"""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64; typedef float f32;
#define KERNEL __kernel __attribute__((reqd_work_group_size({THREADS}, 1, 1))) void
#define GLOBAL __global
#define SHARED __local
#define PRIVATE __private
#define SHARED_ARRAY __local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define ATOMIC_MAX atomic_max
#define F32_OF_BITS as_float
#define BITS_OF_F32 as_uint
#define F64_OF_BITS as_double
#define BITS_OF_F64 as_ulong
f32 widen_half(u16 bits) {{ return vload_half(0, (const __private half*)&bits); }}
// Not vstore_half_rte: PoCL can lose what that writes to a private variable.
u16 round_to_half(f32 x) {{
  u32 sign = (as_uint(x) >> 16) & 0x8000, magnitude = as_uint(fabs(x));
  if (isnan(x)) return sign | 0x7e00;
  // A subnormal half counts in steps of 2^-24, as a float32 does from 0.5 to 1.
  if (fabs(x) < 0x1p-14f) return sign | (as_uint(fabs(x) + 0.5f) - as_uint(0.5f));
  u32 to_nearest_even = 0xfff + ((magnitude >> 13) & 1), bias = (127 - 15) << 23;
  return sign | min((magnitude - bias + to_nearest_even) >> 13, 0x7c00u);
}}""",
    "",
    1024,  # The least that the standard allows a device.
)
