// A program's and an index's tables on one device, and the checked calls that use them.
#pragma once

#include "cuda/queue.h"

namespace solver::cuda {

// `count` row numbers below `rows`. They are checked once, here, so that no later call has to read them back.
class DeviceIndex : public Resident {
 public:
  DeviceIndex(const Queue& queue, py::handle index, int64_t rows) : Resident(queue), rows(rows) {
    const auto numbers = records<int64_t>(index);
    for (int64_t row : numbers)
      if (row < 0 || row >= rows)
        throw std::invalid_argument("an operand has " + std::to_string(rows) + " rows, but its index holds " +
                                    std::to_string(row));
    count = narrowed(numbers.size());
    readers_ = keep(HostLists<int32_t>(rows, [&](auto add) {
      for (int32_t k = 0; k < count; ++k) add(numbers[k], k);
    }));
    data = keep(std::vector<int32_t>(numbers.begin(), numbers.end()));
  }

  void sum_rows(Queue& queue, py::handle values, py::handle out, int64_t batch, int64_t width) const {
    use(queue);
    require(batch >= 0 && width >= 0, "batch and width must not be negative");
    const Buffer input = queue.buffer(values, "values");
    with_dtype(input, [&](auto zero) {
      using T = decltype(zero);
      Products<T>::sum_rows(queue.stream, batch, readers_, input.as<const T>(batch * count * width), count,
                            width, queue.buffer(out, "out").as<T>(batch * rows * width));
    });
  }

  int64_t rows, count;
  const int32_t* data;

 private:
  ItemLists<int32_t> readers_;  // The places in the index that hold each row.
};

class DeviceCode : Resident {
 public:
  // `code` has the attributes of the CPU extension's `Code`.
  DeviceCode(const Queue& queue, py::handle code)
      : Resident(queue),
        registers_(code.attr("registers").cast<int64_t>()),
        operand_sizes_(code.attr("operand_sizes").cast<std::vector<int64_t>>()),
        output_sizes_(code.attr("output_sizes").cast<std::vector<int64_t>>()),
        is_table_(operand_sizes_.size()) {
    const auto instructions = records<program::Instruction, int32_t>(code.attr("instructions"));
    const auto constants = records<double>(code.attr("constants"));
    const auto accesses = records<program::Access, int32_t>(code.attr("accesses"));
    require(registers_ > 0 && registers_ < 1 << 24, "the program has too many registers");
    for (const program::Instruction& instruction : instructions)
      require(valid(instruction, constants.size(), accesses), "the program has an invalid instruction");
    std::vector<OpcodeRun> runs;
    std::vector<Fields> fields;
    for (const auto [op, target, a, b, c] : instructions) {
      const bool reads_table = op == program::Op::kRead || op == program::Op::kNearest;
      if (reads_table) is_table_[accesses[c].table] = true;
      const int32_t array = op == program::Op::kLoad    ? a
                            : op == program::Op::kStore ? target
                            : reads_table               ? accesses[c].table
                                                        : 0;
      if (runs.empty() || runs.back().op != op || runs.back().array != array)
        runs.push_back({op, array, narrowed(fields.size()), narrowed(fields.size())});
      ++runs.back().end;
      fields.push_back({target, a, b, c});
    }
    run_count_ = narrowed(runs.size());
    runs_ = keep(runs);
    fields_ = keep(fields);
    constants_ = keep(constants);
    accesses_ = keep(accesses);
  }

  // Operands and outputs are bool, or of one floating dtype.
  void run(Queue& queue, const py::sequence& operands, const std::vector<const DeviceIndex*>& indices,
           const py::sequence& outputs, int64_t batch, int64_t count) const {
    use(queue);
    if (operands.size() != operand_sizes_.size() || indices.size() != operands.size() ||
        outputs.size() != output_sizes_.size())
      throw std::invalid_argument("the program takes " + std::to_string(operand_sizes_.size()) +
                                  " operands and as many indices, and gives " +
                                  std::to_string(output_sizes_.size()) + " outputs");
    require(batch >= 0 && count >= 0, "batch and count must not be negative");
    if (outputs.size() == 0) return;
    with_dtype(first_floating(queue, operands), [&](auto zero) {
      using T = decltype(zero);
      std::vector<Source> sources;
      std::vector<Destination> destinations;
      for (size_t i = 0; i < indices.size(); ++i)
        sources.push_back(read_operand<T>(queue, operands[i], indices[i], i, batch, count));
      for (int64_t size : output_sizes_) {
        const Buffer output = queue.buffer(py::object(outputs[destinations.size()]), "an output");
        const bool boolean = output.dtype() == Dtype::kBool;
        const int64_t total = batch * count * size;
        destinations.push_back({boolean ? static_cast<void*>(output.as<bool>(total)) : output.as<T>(total),
                                narrowed(size), boolean});
      }
      Interpretation<T> job{runs_, run_count_, fields_, constants_, accesses_, registers_,
                            batch, count,      {},      {},         nullptr};
      queue.fill(job.operands, sources);
      queue.fill(job.outputs, destinations);
      job.spill = queue.scratch<T>(job.spill_size());
      job.run(queue.stream);
    });
  }

 private:
  static Buffer first_floating(const Queue& queue, const py::sequence& operands) {
    for (const py::object operand : operands)
      if (const Buffer buffer = queue.buffer(operand, "an operand"); buffer.dtype() != Dtype::kBool)
        return buffer;
    throw std::invalid_argument("an operand must be float32 or float64");
  }

  bool valid(const program::Instruction& instruction, size_t constants,
             const std::vector<program::Access>& accesses) const {
    using program::Op;
    const auto [op, target, a, b, c] = instruction;
    const auto below = [](int32_t number, uint64_t end) { return number >= 0 && uint64_t(number) < end; };
    if (op == Op::kStore)
      return below(target, output_sizes_.size()) && below(b, output_sizes_[target]) && below(a, registers_);
    if (!below(target, registers_)) return false;
    if (op == Op::kConstant) return below(a, constants);
    if (op == Op::kLoad) return below(a, operand_sizes_.size()) && below(b, operand_sizes_[a]);
    if (program::is_lookup(op))
      return below(a, registers_) && below(b, registers_) && below(c, accesses.size()) &&
             (op == Op::kLocate || valid(op, accesses[c]));
    return op > Op::kStore && op < Op::kStop && below(a, registers_) && below(b, registers_) &&
           below(c, registers_);
  }

  // Whether all that a read or a search can reach is within its table.
  bool valid(program::Op op, const program::Access& x) const {
    const bool searches = op == program::Op::kNearest;
    if (std::min({x.table, x.offset, x.size - 1, x.stride, searches ? x.step : 0, x.third}) < 0) return false;
    const int64_t reach =
        searches ? int64_t(x.size - 1) * x.stride + int64_t(x.width - 1) * x.step : x.size - 1;
    return size_t(x.table) < operand_sizes_.size() && x.offset + reach < operand_sizes_[x.table] &&
           x.third < registers_;
  }

  template <class T>
  Source read_operand(const Queue& queue, py::object tensor, const DeviceIndex* index, size_t number,
                      int64_t batch, int64_t count) const {
    const auto fail = [&](const std::string& cause) {
      throw std::invalid_argument("operand " + std::to_string(number) + " " + cause);
    };
    const Buffer buffer = queue.buffer(tensor, "an operand");
    const py::tuple shape = tensor.attr("shape");
    if (shape.size() < 2) fail("needs a batch axis and a row axis");
    const int64_t elements = shape[0].cast<int64_t>(), rows = shape[1].cast<int64_t>();
    const int64_t size = operand_sizes_[number];
    if (elements != batch && elements != 1)
      fail("has batch size " + std::to_string(elements) + ", not 1 or " + std::to_string(batch));
    const bool boolean = buffer.dtype() == Dtype::kBool;
    if ((!boolean || is_table_[number]) && buffer.dtype() != dtype_of<T>())
      fail("differs from the others in dtype");
    if (buffer.size() != elements * rows * size)
      fail("must hold " + std::to_string(size) + " values in each row");
    if (index) {
      index->use(queue);
      if (index->rows != rows || index->count != count) fail("has an index of the wrong size");
    } else if (rows != count && rows != 1) {
      fail("has " + std::to_string(rows) + " rows, not 1 or " + std::to_string(count));
    }
    return {buffer.data(), index ? index->data : nullptr, elements == 1 ? 0 : rows * size,
            rows == 1 ? 0 : size, boolean};
  }

  int64_t registers_;
  int run_count_;
  std::vector<int64_t> operand_sizes_, output_sizes_;
  std::vector<bool> is_table_;
  const OpcodeRun* runs_;
  const Fields* fields_;
  const double* constants_;
  const program::Access* accesses_;
};

}  // namespace solver::cuda
