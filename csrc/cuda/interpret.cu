// The interpreter of residual programs, with one thread for each instance. Threads of a warp execute the same
// instruction, so decoding does not diverge, and their copies of a register are neighbours in memory.
#include <algorithm>

#include "cuda/launch.cuh"

namespace solver::cuda {
namespace {

using program::Op;

// A block of a long program has fewer threads, so that their registers still fit in shared memory.
constexpr int kFewestLanes = 8;

// Beyond that, registers go to a tensor. Its size bounds the threads, which then loop. A local array would
// instead make the driver reserve memory for the whole device, behind torch's back.
constexpr int64_t kSpillBytes = 64 << 20;

// The compiler must know the registers' address space, or it reaches them by slower, generic loads.
template <class T, bool kSpills>
__global__ void __launch_bounds__(kWarp) interpret(const __grid_constant__ Interpretation<T> job) {
  const int lanes = blockDim.x, stride = lanes * sizeof(T);
  T* const registers = (kSpills ? job.spill + blockIdx.x * job.registers * lanes : shared<T>()) + threadIdx.x;
  const auto reg = [&](int number) -> T& {
    using Offset = std::conditional_t<kSpills, int64_t, int>;
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(registers) + Offset{number} * stride);
  };
  for (int64_t instance = global_thread(); instance < job.batch * job.count;
       instance += int64_t{gridDim.x} * lanes) {
    const int64_t element = instance / job.count, member = instance % job.count;
    for (int number = 0; number < job.run_count; ++number) {
      const OpcodeRun run = read_only(job.runs + number);
      // The scheduler makes runs of one opcode, so the opcode is decoded once for each run.
      const auto for_each = [&](auto execute) {
        int at = run.begin;
#pragma unroll 1
        do execute(read_only(job.fields + at));
        while (++at != run.end);
      };
      switch (run.op) {
        case Op::kConstant:
          for_each([&](Fields f) { reg(f.target) = static_cast<T>(job.constants[f.a]); });
          break;
        case Op::kLoad: {
          const Source from = job.operands[run.array];
          const int64_t row = from.index ? from.index[member] : member;
          const int64_t first = element * from.batch_stride + row * from.row_stride;
          const auto load = [&](auto* data) { for_each([&](Fields f) { reg(f.target) = data[f.b]; }); };
          from.boolean ? load(static_cast<const bool*>(from.data) + first)
                       : load(static_cast<const T*>(from.data) + first);
        } break;
        case Op::kStore: {
          const Destination to = job.outputs[run.array];
          const auto store = [&](auto* data) { for_each([&](Fields f) { data[f.b] = reg(f.a); }); };
          to.boolean ? store(static_cast<bool*>(to.data) + instance * to.size)
                     : store(static_cast<T*>(to.data) + instance * to.size);
        } break;
        case Op::kLocate:
          for_each([&](Fields f) { reg(f.target) = program::locate(job.accesses[f.c], reg(f.a), reg(f.b)); });
          break;
        case Op::kRead:
        case Op::kNearest: {
          const Source from = job.operands[run.array];
          const int64_t row = from.index ? from.index[member] : member;
          const T* table =
              static_cast<const T*>(from.data) + element * from.batch_stride + row * from.row_stride;
          for_each([&](Fields f) {
            const program::Access& access = job.accesses[f.c];
            reg(f.target) = run.op == Op::kRead
                                ? program::read(access, table, reg(f.a))
                                : program::nearest(access, table, reg(f.a), reg(f.b), reg(access.third));
          });
        } break;
#define X(name, arity, value)                                                                  \
  case Op::k##name:                                                                            \
    for_each([&](Fields f) {                                                                   \
      reg(f.target) = program::evaluate<T>(Op::k##name, reg(f.a), arity > 1 ? reg(f.b) : T(0), \
                                           arity > 2 ? reg(f.c) : T(0));                       \
    });                                                                                        \
    break;
          SOLVER_ARITHMETIC(X)
#undef X
        default:
          break;
      }
    }
  }
}

// The threads of a block whose registers are in shared memory, or 0 if they cannot be.
int lanes_in_shared_memory(int64_t lane_bytes) {
  for (int lanes = kWarp; lanes >= kFewestLanes; lanes /= 2)
    if (lanes * lane_bytes <= kSharedBytes) return lanes;
  return 0;
}

}  // namespace

template <class T>
int64_t Interpretation<T>::spill_size() const {
  const int64_t lane_bytes = registers * sizeof(T);
  if (lanes_in_shared_memory(lane_bytes)) return 0;
  return std::min(divide_up(batch * count, kWarp), divide_up(kSpillBytes, kWarp * lane_bytes)) * registers *
         kWarp;
}

template <class T>
void Interpretation<T>::run(Stream stream) const {
  const char* action = "running a residual program";
  if (const int lanes = lanes_in_shared_memory(registers * sizeof(T)))
    launch(stream, action, interpret<T, false>,
           {divide_up(batch * count, lanes), lanes, registers * lanes * sizeof(T)}, *this);
  else
    launch(stream, action, interpret<T, true>, {spill_size() / (registers * kWarp), kWarp}, *this);
}

template struct Interpretation<float>;
template struct Interpretation<double>;

}  // namespace solver::cuda
