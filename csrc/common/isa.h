// Chooses the instruction set at run time. for_each_isa.h compiles the kernels for each.
#pragma once

#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#define SOLVER_X86 1
#include <immintrin.h>
#endif

namespace solver {

enum class Isa { kPortable, kAvx2, kAvx512 };

// The widest set that the processor has. SOLVER_ISA=portable or avx2 lowers it, so that one machine tests
// them all.
inline Isa isa() {
  static const Isa chosen = [] {
#ifdef SOLVER_X86
    const char* cap = std::getenv("SOLVER_ISA");
    const auto capped_at = [&](const char* name) { return cap && !std::strcmp(cap, name); };
    if (capped_at("portable") || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
      return Isa::kPortable;
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    return wide && !capped_at("avx2") ? Isa::kAvx512 : Isa::kAvx2;
#else
    return Isa::kPortable;
#endif
  }();
  return chosen;
}

inline const char* isa_name() {
  return isa() == Isa::kAvx512 ? "avx512" : isa() == Isa::kAvx2 ? "avx2" : "portable";
}

}  // namespace solver

// SOLVER_DISPATCH(f<T>(x)) calls the copy of f that was compiled for this processor.
#ifdef SOLVER_X86
#define SOLVER_DISPATCH(...)                                       \
  (::solver::isa() == ::solver::Isa::kAvx512 ? avx512::__VA_ARGS__ \
   : ::solver::isa() == ::solver::Isa::kAvx2 ? avx2::__VA_ARGS__   \
                                             : portable::__VA_ARGS__)
#else
#define SOLVER_DISPATCH(...) portable::__VA_ARGS__
#endif
