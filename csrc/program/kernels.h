// Executes a program on one block of instances, one lane each. Included once for each instruction set.

#include "program/vector_math.h"
// The look-ups use that.
#include "program/lookup_kernels.h"

template <class T, int kVectors>
struct Block {
  using M = Math<T>;
  using V = typename M::V;
  typedef T Quad __attribute__((vector_size(kTile * sizeof(T)), aligned(sizeof(T)), may_alias));
  static constexpr int kLanes = kVectors * M::kLanes;
  static constexpr int kStrip = std::min(kVectors, kWideBytes / kVectorBytes);  // It fits in the processor.
  static_assert(kTile == 4 && kLanes % kTile == 0);

  // to(i)[j] = from(j)[i], for i and j below 4.
  template <class From, class To>
  __attribute__((always_inline)) static void transpose(From from, To to) {
#ifdef __clang__
#define SOLVER_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
    typedef typename M::Integer Picks __attribute__((vector_size(kTile * sizeof(T))));
#define SOLVER_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Picks{__VA_ARGS__})
#endif
    const Quad a = *(const Quad*)from(0), b = *(const Quad*)from(1);
    const Quad c = *(const Quad*)from(2), d = *(const Quad*)from(3);
    const Quad ab_even = SOLVER_SHUFFLE(a, b, 0, 4, 2, 6), ab_odd = SOLVER_SHUFFLE(a, b, 1, 5, 3, 7);
    const Quad cd_even = SOLVER_SHUFFLE(c, d, 0, 4, 2, 6), cd_odd = SOLVER_SHUFFLE(c, d, 1, 5, 3, 7);
    *(Quad*)to(0) = SOLVER_SHUFFLE(ab_even, cd_even, 0, 1, 4, 5);
    *(Quad*)to(1) = SOLVER_SHUFFLE(ab_odd, cd_odd, 0, 1, 4, 5);
    *(Quad*)to(2) = SOLVER_SHUFFLE(ab_even, cd_even, 2, 3, 6, 7);
    *(Quad*)to(3) = SOLVER_SHUFFLE(ab_odd, cd_odd, 2, 3, 6, 7);
#undef SOLVER_SHUFFLE
  }

  // Runs the instructions of one opcode that follow each other, and gives the last. No range ends in
  // arithmetic.
  //
  // In a sum of products, each one's operand c is the result before it. That is kept in the processor, since
  // reading back what was just stored would take several times as long as the product.
  template <Op kOp, class Value>
  __attribute__((always_inline)) static const Instruction* repeat(const Instruction* at, V* registers,
                                                                  Value value) {
    for (;; ++at) {
      const Instruction* const first = at;
      for (int strip = 0; strip < kVectors; strip += kStrip) {
        const auto place = [&](int number) { return registers + ptrdiff_t(number) * kVectors + strip; };
        V results[kStrip];
        _Pragma("GCC unroll 16") for (int u = 0; u < kStrip; ++u) results[u] = place(first->c)[u];
        for (at = first;; ++at) {
          V *const target = place(at->target), *const a = place(at->a), *const b = place(at->b);
          _Pragma("GCC unroll 16") for (int u = 0; u < kStrip; ++u) results[u] =
              value(a[u], b[u], results[u]);
          _Pragma("GCC unroll 16") for (int u = 0; u < kStrip; ++u) target[u] = results[u];
          if (arity(kOp) < 3 || at[1].op != kOp || at[1].c != at->target) break;
        }
      }
      if (at[1].op != kOp) return at;
    }
  }

  static void run(const Code& code, const Workspace<T>& space) {
    V* const registers = reinterpret_cast<V*>(space.registers);
    const Instruction* const end = code.instructions.data() + space.end;
    for (const Instruction* at = code.instructions.data() + space.start; at != end; ++at) {
#define SOLVER_REGISTER(number) (registers + ptrdiff_t(number) * kVectors)
#define SOLVER_CASE(name, value)                                                                     \
  case Op::k##name:                                                                                  \
    at = repeat<Op::k##name>(at, registers,                                                          \
                             [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { return value; }); \
    break
      switch (at->op) {
        SOLVER_CASE(Add, a + b);
        SOLVER_CASE(Sub, a - b);
        SOLVER_CASE(NegAdd, -a - b);
        SOLVER_CASE(Mul, a * b);
        SOLVER_CASE(NegMul, -a * b);
        SOLVER_CASE(MulAdd, M::fma(a, b, c));
        SOLVER_CASE(MulSub, M::fma(a, b, -c));
        SOLVER_CASE(NegMulAdd, M::fma(-a, b, c));
        SOLVER_CASE(NegMulSub, M::fma(-a, b, -c));
        SOLVER_CASE(MaskedMul, ((a != 0) & (b != 0)) ? a * b : V{});
        SOLVER_CASE(NegMaskedMul, ((a != 0) & (b != 0)) ? -a * b : V{});
        SOLVER_CASE(MaskedMulAdd, ((a != 0) & (b != 0)) ? M::fma(a, b, c) : c);
        SOLVER_CASE(MaskedMulSub, ((a != 0) & (b != 0)) ? M::fma(a, b, -c) : -c);
        SOLVER_CASE(NegMaskedMulAdd, ((a != 0) & (b != 0)) ? M::fma(-a, b, c) : c);
        SOLVER_CASE(NegMaskedMulSub, ((a != 0) & (b != 0)) ? M::fma(-a, b, -c) : -c);
        SOLVER_CASE(Div, a / b);
        SOLVER_CASE(Neg, -a);
        SOLVER_CASE(Abs, M::abs(a));
        SOLVER_CASE(Sqrt, M::sqrt(a));
        SOLVER_CASE(Max, ((a > b) | (a != a)) ? a : b);
        SOLVER_CASE(Less, a < b ? M::all(1) : V{});
        SOLVER_CASE(LessEqual, a <= b ? M::all(1) : V{});
        SOLVER_CASE(Equal, a == b ? M::all(1) : V{});
        SOLVER_CASE(NotEqual, a != b ? M::all(1) : V{});
        SOLVER_CASE(Select, a != 0 ? b : c);
        case Op::kConstant:
          fill(SOLVER_REGISTER(at->target), T(code.constants[at->a]));
          break;
        case Op::kLoad:
          at += load(at, space) - 1;
          break;
        case Op::kStore:
          at += store(at, space) - 1;
          break;
        case Op::kLocate:
        case Op::kRead:
        case Op::kNearest:
          Lookups<T, kVectors>::run(*at, code.accesses[at->c], space);
          break;
        default:
          M::apply(at->op, SOLVER_REGISTER(at->target), SOLVER_REGISTER(at->a), SOLVER_REGISTER(at->b),
                   kVectors);
      }
#undef SOLVER_CASE
#undef SOLVER_REGISTER
    }
  }

  // These two give the number of instructions that they have run.
  static int load(const Instruction* at, const Workspace<T>& space) {
    const Rows<const T>& rows = space.operands[at->a];
    const int scalar = at->b;
    T* const target = space.registers + ptrdiff_t(at->target) * kLanes;
    if (rows.spread == Spread::kUniform) return fill((V*)target, rows.first[scalar]), 1;
    if (at->c == kTile) {
      T* targets[kTile];
      for (int k = 0; k < kTile; ++k) targets[k] = space.registers + ptrdiff_t(at[k].target) * kLanes;
      rows.visit([&](auto row) {
        for (int lane = 0; lane < kLanes; lane += kTile)
          transpose([&](int j) { return row(lane + j) + scalar; }, [&](int i) { return targets[i] + lane; });
      });
      return kTile;
    }
    switch (rows.spread == Spread::kConsecutive ? rows.size : 0) {
      case 1:
        return load_every<1>(rows.first, target), 1;
      case 2:
        return load_every<2>(rows.first + scalar, target), 1;
      case 3:
        return load_every<3>(rows.first + scalar, target), 1;
    }
    rows.visit([&](auto row) {
      for (int lane = 0; lane < kLanes; ++lane) target[lane] = row(lane)[scalar];
    });
    return 1;
  }

  static int store(const Instruction* at, const Workspace<T>& space) {
    const Rows<T>& rows = space.outputs[at->target];
    const int scalar = at->b, active = space.active;
    const T* const source = space.registers + ptrdiff_t(at->a) * kLanes;
    if (at->c == kTile) {
      const T* sources[kTile];
      for (int k = 0; k < kTile; ++k) sources[k] = space.registers + ptrdiff_t(at[k].a) * kLanes;
      rows.visit([&](auto row) {
        for (int lane = 0; lane < active; lane += kTile)
          transpose([&](int j) { return sources[j] + lane; }, [&](int i) { return row(lane + i) + scalar; });
      });
      return kTile;
    }
    if (rows.spread == Spread::kConsecutive && rows.size == 1)
      return std::memcpy(rows.first, source, kLanes * sizeof(T)), 1;
    rows.visit([&](auto row) {
      _Pragma("GCC unroll 8") for (int lane = 0; lane < active; ++lane) row(lane)[scalar] = source[lane];
    });
    return 1;
  }

  // Rows that are too short for a tile. With a constant stride, the compiler reads them in vectors.
  template <int kStride>
  static void load_every(const T* __restrict from, T* __restrict to) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = from[lane * kStride];
  }

  static void fill(V* target, T value) {
    for (int u = 0; u < kVectors; ++u) target[u] = M::all(value);
  }
};

// The narrowest block, in bytes a register: one vector, or one tile if that is more.
template <class T>
constexpr int narrow_bytes() {
  return std::max<int>(kVectorBytes, kTile * sizeof(T));
}

template <class T>
void run_block(const Code& code, const Workspace<T>& space, int bytes) {
  if (bytes == kWidestBytes) return Block<T, kWidestBytes / kVectorBytes>::run(code, space);
  if (bytes == kWideBytes) return Block<T, kWideBytes / kVectorBytes>::run(code, space);
  if (bytes == kMediumBytes) return Block<T, kMediumBytes / kVectorBytes>::run(code, space);
  Block<T, narrow_bytes<T>() / kVectorBytes>::run(code, space);
}
