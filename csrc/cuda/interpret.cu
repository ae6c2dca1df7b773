// The interpreter of residual programs, with one thread for each instance. Threads of a warp execute the same
// instruction, so decoding does not diverge, and their copies of a register are neighbours in memory.
#include <algorithm>

#include "cuda/launch.cuh"

namespace solver::cuda {
namespace {

using program::Instruction;
using program::Op;

// Registers that do not fit in shared memory go to a tensor. Its size bounds the threads, which then loop. A
// local array would instead make the driver reserve memory for the whole device, behind torch's back.
constexpr int64_t kSpillBytes = 64 << 20;

template <class T>
__global__ void __launch_bounds__(kWarp) interpret(Interpretation<T> job) {
  T* const registers =
      (job.spill ? job.spill + blockIdx.x * job.registers * kWarp : shared<T>()) + threadIdx.x;
  const auto reg = [&](int number) -> T& { return registers[number * kWarp]; };
  for (int64_t instance = global_thread(); instance < job.batch * job.count;
       instance += int64_t{gridDim.x} * kWarp) {
    const int64_t element = instance / job.count, member = instance % job.count;
    for (const Instruction* at = job.instructions; at != job.instructions_end; ++at) {
      const Instruction instruction = *at;
      switch (instruction.op) {
        case Op::kConstant:
          reg(instruction.target) = static_cast<T>(job.constants[instruction.a]);
          break;
        case Op::kLoad: {
          const Source<T> from = job.operands[instruction.a];
          const int64_t row = from.index ? from.index[member] : member;
          reg(instruction.target) =
              from.data[element * from.batch_stride + row * from.row_stride + instruction.b];
        } break;
        case Op::kStore: {
          const Destination<T> to = job.outputs[instruction.target];
          to.data[instance * to.size + instruction.b] = reg(instruction.a);
        } break;
#define X(name, arity, value)                                                                        \
  case Op::k##name:                                                                                  \
    reg(instruction.target) =                                                                        \
        program::evaluate<T>(Op::k##name, reg(instruction.a), arity > 1 ? reg(instruction.b) : T(0), \
                             arity > 2 ? reg(instruction.c) : T(0));                                 \
    break;
          SOLVER_ARITHMETIC(X)
#undef X
        default:
          break;
      }
    }
  }
}

}  // namespace

template <class T>
int64_t Interpretation<T>::spill_size() const {
  const int64_t block_bytes = registers * kWarp * static_cast<int64_t>(sizeof(T));
  if (block_bytes <= kSharedBytes) return 0;
  return std::min(divide_up(batch * count, kWarp), divide_up(kSpillBytes, block_bytes)) * registers * kWarp;
}

template <class T>
void Interpretation<T>::run(Stream stream) const {
  const Grid grid = spill ? Grid{spill_size() / (registers * kWarp), kWarp}
                          : Grid{divide_up(batch * count, kWarp), kWarp, registers * kWarp * sizeof(T)};
  launch(stream, "running a residual program", interpret<T>, grid, *this);
}

template struct Interpretation<float>;
template struct Interpretation<double>;

}  // namespace solver::cuda
