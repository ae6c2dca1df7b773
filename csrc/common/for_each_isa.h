// Includes the file SOLVER_KERNELS once for each instruction set, in the namespaces portable, avx2 and
// avx512, each with its own kVectorBytes and SOLVER_VECTOR_BYTES.
//
// Include common/isa.h and every standard header first, and none from the kernels' file: an inline function
// first seen here would be compiled for AVX-512 and might then be the copy that the linker keeps for every
// caller.

#define SOLVER_VECTOR_BYTES 16
namespace portable {
constexpr int kVectorBytes = SOLVER_VECTOR_BYTES;
#include SOLVER_KERNELS
}  // namespace portable
#undef SOLVER_VECTOR_BYTES

#ifdef SOLVER_X86

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
#define SOLVER_VECTOR_BYTES 32
namespace avx2 {
constexpr int kVectorBytes = SOLVER_VECTOR_BYTES;
#include SOLVER_KERNELS
}  // namespace avx2
#undef SOLVER_VECTOR_BYTES

#ifdef __clang__
#pragma clang attribute pop
#pragma clang attribute push(__attribute__((target("avx2,fma,avx512f,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512f,avx512dq,avx512vl")
#endif
#define SOLVER_VECTOR_BYTES 64
namespace avx512 {
constexpr int kVectorBytes = SOLVER_VECTOR_BYTES;
#include SOLVER_KERNELS
}  // namespace avx512
#undef SOLVER_VECTOR_BYTES

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif  // SOLVER_X86
#undef SOLVER_KERNELS
