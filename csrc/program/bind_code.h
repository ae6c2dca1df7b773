// Runs or records a program, from Python.
#pragma once

#include "common/launch.h"
#include "common/pages.h"
#include "program/code.h"

namespace solver::program {

namespace py = pybind11;

// Where a launch finds an array of numbers, or a mask.
template <class T, class Flag>
struct Located {
  Pointer<T> data;
  Pointer<Flag> flags;

  Located(const Argument& array, const Binding& binding, int64_t size, int64_t each) {
    if (array.dtype() == Dtype::kBool && each == 1) {
      flags = array.as<Flag>(binding, size);
    } else {
      data = array.as<T>(binding, size);
    }
  }
};

template <class T>
using Source = std::pair<Located<const T, const bool>, Operand<T>>;

// An operand of shape (elements, rows, ...), as Python gives it.
struct Input {
  Argument array;
  std::optional<Argument> index;
  size_t number;
  int64_t elements;
  Size rows;

  Input(py::handle operand, py::handle its_index, size_t number)
      : array(operand, "an operand"), number(number) {
    static const py::handle shape_name = PyUnicode_InternFromString("shape");
    const py::tuple shape = operand.attr(shape_name);
    if (shape.size() < 2) fail("needs a batch axis and a row axis");
    elements = shape[0].cast<int64_t>(), rows = size_from(shape[1]);
    if (!its_index.is_none()) index.emplace(its_index, "an index");
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::invalid_argument("operand " + std::to_string(number) + " " + cause);
  }

  template <class T>
  Source<T> checked(const Binding& binding, int64_t size, int64_t batch, int64_t count) const {
    const int64_t n = rows(binding), total = array.size(binding);
    if (elements != batch && elements != 1)
      fail("has batch size " + std::to_string(elements) + ", not 1 or " + std::to_string(batch));
    if (array.dtype() != dtype_of<T>() && array.dtype() != Dtype::kBool)
      fail("differs from the others in dtype");
    if (total != elements * n * size) fail("must hold " + std::to_string(size) + " values in each row");
    const Located<const T, const bool> data(array, binding, total, size);
    Operand<T> operand{nullptr, nullptr, elements == 1 && !array.is_placeholder() ? 0 : n * size,
                       n == 1 ? 0 : size};
    if (!array.is_placeholder() && !data.data.fixed && !data.flags.fixed && total)
      fail("has no memory of its own");
    if (!index) {
      if (n != count && n != 1) fail("has " + std::to_string(n) + " rows, not 1 or " + std::to_string(count));
      return {data, operand};
    }
    operand.index = index->as_index(binding, count);
    int64_t signs = 0;  // Without a branch, the compiler checks whole vectors.
    for (int64_t k = 0; k < count; ++k)
      signs |= operand.index[k] | int64_t(n - 1 - uint64_t(operand.index[k]));
    for (int64_t k = 0; signs < 0 && k < count; ++k)
      if (uint64_t(operand.index[k]) >= uint64_t(n))
        fail("has " + std::to_string(n) + " rows, but its index holds " + std::to_string(operand.index[k]));
    return {data, operand};
  }
};

template <class T>
struct ProgramCall {
  const Code& code;
  std::vector<Input> inputs;
  std::vector<Argument> outputs;
  int64_t batch;
  Size instances;

  auto operator()(Binding& binding) const {
    const int64_t count = instances(binding);
    if (batch < 0 || count < 0) throw std::invalid_argument("batch and count must not be negative");
    binding.heaviest = std::max(binding.heaviest, {count * int64_t(code.instructions.size()), count});
    std::vector<Source<T>> from;
    std::vector<Located<T, bool>> to;
    from.reserve(inputs.size()), to.reserve(outputs.size());
    for (const Input& input : inputs)
      from.push_back(input.checked<T>(binding, code.operand_sizes[input.number], batch, count));
    for (const int64_t each : code.output_sizes) {
      to.emplace_back(outputs[to.size()], binding, batch * count * each, each);
      if (T* data = to.back().data.fixed) prefer_huge_pages(data, sizeof(T) * batch * count * each);
    }
    return [&code = code, from = std::move(from), to = std::move(to), count](const Frame& frame) {
      Call<T> call{{}, {}, frame.batch, count};
      call.operands.reserve(from.size()), call.outputs.reserve(to.size());
      for (const auto& [array, operand] : from) {
        const bool shared = array.data.shared(frame) || array.flags.shared(frame);
        call.operands.push_back({array.data.first(frame), operand.index, shared ? 0 : operand.batch_stride,
                                 operand.row_stride, array.flags.first(frame)});
      }
      for (const auto& [data, flags] : to) call.outputs.push_back({data(frame), flags(frame)});
      interpret(code, call, frame.threads);
    };
  }
};

// Operands and outputs are of one floating dtype, or are masks.
inline void run(const Code& code, const py::sequence& operands, const py::sequence& indices,
                const py::sequence& outputs, int64_t batch, py::handle count, int threads) {
  if (operands.size() != code.operand_sizes.size() || indices.size() != operands.size() ||
      outputs.size() != code.output_sizes.size())
    throw std::invalid_argument("the program takes " + std::to_string(code.operand_sizes.size()) +
                                " operands and as many indices, and gives " +
                                std::to_string(code.output_sizes.size()) + " outputs");
  if (outputs.size() == 0) return;
  std::vector<Input> from;
  from.reserve(operands.size());
  for (size_t i = 0; i < code.operand_sizes.size(); ++i)
    from.emplace_back(py::object(operands[i]), py::object(indices[i]), i);
  std::vector<Argument> to = arguments(outputs, "an output");

  const auto is_real = [](const Argument& x) {
    return x.dtype() == Dtype::kFloat32 || x.dtype() == Dtype::kFloat64;
  };
  const Argument* real = nullptr;
  for (const Input& input : from) real = is_real(input.array) ? &input.array : real;
  for (const Argument& output : to) real = is_real(output) ? &output : real;
  if (!real) throw std::invalid_argument("operands must be float32 or float64");
  with_dtype(*real, [&](auto zero) {
    ProgramCall<decltype(zero)> call{code, std::move(from), std::move(to), batch, size_from(count)};
    if (!call.outputs[0].is_placeholder()) return run_now(call, batch, threads);
    py::list owners;  // The tensors among the arguments.
    for (const Input& input : call.inputs) {
      if (!input.array.is_placeholder()) owners.append(operands[input.number]);
      if (input.index && !input.index->is_placeholder()) owners.append(indices[input.number]);
    }
    record(py::object(outputs[0]), std::move(call), py::make_tuple(py::cast(&code), owners));
  });
}

}  // namespace solver::program
