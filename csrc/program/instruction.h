// The instruction set of residual programs: opcodes, encoding and the scalar meaning of each opcode.
// Shared by the constant folder, the CPU interpreter and the CUDA kernel, so it must stay compilable by nvcc.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define SOLVER_HOST_DEVICE __host__ __device__
#else
#define SOLVER_HOST_DEVICE
#endif

// X(name, number of operands, value in terms of a, b, c of type T). Truth values are 0 and 1.
// clang-format off
#define SOLVER_ARITHMETIC(X)                                         \
  X(Add, 2, a + b)                                                   \
  X(Sub, 2, a - b)                                                   \
  X(NegAdd, 2, -a - b)                                               \
  X(Mul, 2, a * b)                                                   \
  X(NegMul, 2, -a * b)                                               \
  X(MulAdd, 3, std::fma(a, b, c))                                    \
  X(MulSub, 3, std::fma(a, b, -c))                                   \
  X(NegMulAdd, 3, std::fma(-a, b, c))                                \
  X(NegMulSub, 3, std::fma(-a, b, -c))                               \
  X(MaskedMul, 2, a == 0 || b == 0 ? T(0) : a * b)                   \
  X(NegMaskedMul, 2, a == 0 || b == 0 ? T(0) : -a * b)               \
  X(MaskedMulAdd, 3, a == 0 || b == 0 ? c : std::fma(a, b, c))       \
  X(MaskedMulSub, 3, a == 0 || b == 0 ? -c : std::fma(a, b, -c))     \
  X(NegMaskedMulAdd, 3, a == 0 || b == 0 ? c : std::fma(-a, b, c))   \
  X(NegMaskedMulSub, 3, a == 0 || b == 0 ? -c : std::fma(-a, b, -c)) \
  X(Div, 2, a / b)                                                   \
  X(Neg, 1, -a)                                                      \
  X(Abs, 1, std::fabs(a))                                            \
  X(CopySign, 2, std::copysign(a, b))                                \
  X(Max, 2, a > b || a != a ? a : b)                                 \
  X(Less, 2, T(a < b))                                               \
  X(LessEqual, 2, T(a <= b))                                         \
  X(Equal, 2, T(a == b))                                             \
  X(NotEqual, 2, T(a != b))                                          \
  X(Select, 3, a != 0 ? b : c)                                       \
  X(Floor, 1, std::floor(a))                                         \
  X(Round, 1, std::rint(a))                                          \
  X(Fmod, 2, std::fmod(a, b))                                        \
  X(Narrow, 1, T(float(a)))                                          \
  X(Sqrt, 1, std::sqrt(a))                                           \
  X(Hypot, 2, std::hypot(a, b))                                      \
  X(Pow, 2, std::pow(a, b))                                          \
  X(Exp, 1, std::exp(a))                                             \
  X(Expm1, 1, std::expm1(a))                                         \
  X(Log, 1, std::log(a))                                             \
  X(Log1p, 1, std::log1p(a))                                         \
  X(Sin, 1, std::sin(a))                                             \
  X(Cos, 1, std::cos(a))                                             \
  X(Tan, 1, std::tan(a))                                             \
  X(Asin, 1, std::asin(a))                                           \
  X(Acos, 1, std::acos(a))                                           \
  X(Atan2, 2, std::atan2(a, b))                                      \
  X(Sinh, 1, std::sinh(a))                                           \
  X(Cosh, 1, std::cosh(a))                                           \
  X(Tanh, 1, std::tanh(a))                                           \
  X(Asinh, 1, std::asinh(a))                                         \
  X(Acosh, 1, std::acosh(a))                                         \
  X(Atanh, 1, std::atanh(a))                                         \
  X(Erf, 1, std::erf(a))                                             \
  X(Erfc, 1, std::erfc(a))
// clang-format on

namespace solver::program {

enum class Op : int32_t {
  kConstant,  // register[target] = constants[a]
  kLoad,      // register[target] = scalar b of operand a
  kStore,     // scalar b of output `target` = register[a]
#define X(name, arity, value) \
  k##name,  // register[target] = evaluate(op, register[a], register[b], register[c])
  SOLVER_ARITHMETIC(X)
#undef X
  // Look-ups, whose fixed part is accesses[c]: see lookup.h.
  kLocate,   // register[target] = the address register[a], moved along an axis by the index register[b]
  kRead,     // register[target] = a table's scalar at the address register[a]
  kNearest,  // register[target] = the number of a table's row nearest to (register[a], register[b], a third)
  // These two occur in graphs only, never in a program.
  kStop,
  kDerivative,
};

// Operands that an arithmetic instruction does not use are register 0. The target may be one of the operands.
//
// A load or store with c == kTile starts a run of kTile of its kind on consecutive scalars, which the CPU
// transposes together. It is only a hint: executing the instructions one by one gives the same result.
struct Instruction {
  Op op;
  int32_t target, a, b, c;
};
constexpr int kTile = 4;

SOLVER_HOST_DEVICE constexpr int arity(Op op) {
  switch (op) {
#define X(name, arity, value) \
  case Op::k##name:           \
    return arity;
    SOLVER_ARITHMETIC(X)
#undef X
    case Op::kLocate:
      return 2;
    case Op::kNearest:
      return 3;
    default:
      return op == Op::kStop || op == Op::kStore || op == Op::kRead;
  }
}

// A graph has two products, kMul and kMaskedMul. Each has the same six instructions, in the same order.
constexpr bool is_product(Op op) { return op >= Op::kMul && op <= Op::kNegMaskedMulSub; }
constexpr Op product_in(Op op) { return op < Op::kMaskedMul ? Op::kMul : Op::kMaskedMul; }
// The instruction that is to `product` as `op` is to its own.
constexpr Op with_product(Op op, Op product) { return Op(int(op) - int(product_in(op)) + int(product)); }

SOLVER_HOST_DEVICE constexpr bool is_lookup(Op op) { return op >= Op::kLocate && op <= Op::kNearest; }

template <class T>
SOLVER_HOST_DEVICE T evaluate(Op op, T a, T b, T c) {
  switch (op) {
#define X(name, arity, value) \
  case Op::k##name:           \
    return value;
    SOLVER_ARITHMETIC(X)
#undef X
    default:
      return a;
  }
}

}  // namespace solver::program
