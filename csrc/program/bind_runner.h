// The Python interface of the runner, and the launches that join the others: copies, sums and maxima.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>

#include "common/launch.h"
#include "program/runner.h"

namespace solver::program {

namespace py = pybind11;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Work>
void with_any_dtype(const Argument& argument, Work&& work) {
  argument.dtype() == Dtype::kBool ? work(bool{}) : with_dtype(argument, work);
}

// target[to + i * repeat + j] = source[from + i], converted, for i < count and j < repeat.
inline void record_copy(py::handle source, int64_t from, py::handle target, int64_t to, int64_t count,
                        int64_t repeat) {
  const Argument in(source, "source"), out(target, "target");
  require(in.is_placeholder() && out.is_placeholder(), "only placeholders are copied here");
  require(std::min({from, to, count, repeat}) >= 0 && from + count <= in.size() &&
              to + count * repeat <= out.size(),
          "the copy is out of range");
  with_any_dtype(in, [&](auto in_zero) {
    with_any_dtype(out, [&](auto out_zero) {
      using Out = decltype(out_zero);
      const auto a = in.as<const decltype(in_zero)>(in.size());
      const auto b = out.as<Out>(out.size());
      const auto launch = [=, in_size = in.size(), out_size = out.size()](const Frame& frame) {
        const int64_t stride = a.shared(frame) ? 0 : in_size;
        const bool whole = repeat == 1 && count == stride && count == out_size;  // The rows are then one run.
        const int64_t rows = whole ? 1 : frame.batch, length = whole ? count * frame.batch : count;
        for (int64_t row = 0; row < rows; ++row) {
          const auto* x = a.first(frame) + row * stride + from;
          Out* y = b(frame) + row * out_size + to;
          if (repeat == 1) std::copy_n(x, length, y);
          for (int64_t i = 0; repeat > 1 && i < length; ++i) std::fill_n(y + i * repeat, repeat, Out(x[i]));
        }
      };
      out.submit(launch, 1, 1, [] { return py::none(); });
    });
  });
}

// target = mask ? chosen : other, where each entry of the mask decides an equal share. A choice has the
// target's size, or is a single entry, which may be a tensor's. It may also be the target itself.
inline void record_select(py::handle mask, py::handle chosen, py::handle other, py::handle target) {
  const Argument flags(mask, "mask"), first(chosen, "a choice"), second(other, "a choice"),
      out(target, "target");
  require(
      flags.is_placeholder() && out.is_placeholder() && flags.size() > 0 && out.size() % flags.size() == 0,
      "the mask and the target must be placeholders that fit");
  with_any_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    const int64_t size = out.size(), shares = flags.size(), share = size / shares;
    const auto choice = [&](const Argument& x) {
      const int64_t entries = x.size() == 1 ? 1 : size;
      return std::pair(x.as<const T>(entries), entries);
    };
    const auto launch = [=, deciding = flags.as<const bool>(shares), result = out.as<T>(size),
                         choices = std::array{choice(second), choice(first)}](const Frame& frame) {
      for (int64_t row = 0; row < frame.batch; ++row) {
        for (int64_t i = 0; i < shares; ++i) {
          const auto& [source, entries] = choices[*(deciding.row(frame, row, shares) + i)];
          const T* from = source.row(frame, row, entries);
          T* to = result(frame) + row * size + i * share;
          if (entries == 1) {
            std::fill_n(to, share, *from);
          } else if (from + i * share != to) {
            std::copy_n(from + i * share, share, to);
          }
        }
      }
    };
    const auto kept = [](const Argument& x, py::handle object) {
      return x.is_placeholder() ? py::handle(Py_None) : object;
    };
    out.submit(launch, 1, 1, [&] { return py::make_tuple(kept(first, chosen), kept(second, other)); });
  });
}

// Pairwise and in double, so that the rounding error hardly grows with the count.
template <class T>
double sum_of(const T* x, int64_t count) {
  if (count > 256) return sum_of(x, count / 2) + sum_of(x + count / 2, count - count / 2);
  double lanes[4] = {};
  for (; count >= 4; count -= 4, x += 4)
    for (int i = 0; i < 4; ++i) lanes[i] += x[i];
  for (int i = 0; i < count; ++i) lanes[0] += x[i];
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

// Sums each batch element's entries of all the sources.
inline void record_sum(const py::sequence& sources, py::handle target) {
  const Argument out(target, "target");
  with_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    std::vector<std::pair<Pointer<const T>, int64_t>> parts;
    for (const py::object source : sources) {
      const Argument in(source, "source");
      require(in.is_placeholder() && out.is_placeholder(), "only placeholders are summed here");
      parts.push_back({in.as<const T>(in.size()), in.size()});
    }
    const auto launch = [parts, result = out.as<T>(1)](const Frame& frame) {
      for (int64_t element = 0; element < frame.batch; ++element) {
        double total = 0;
        for (const auto& [part, size] : parts) total += sum_of(part(frame) + element * size, size);
        result(frame)[element] = static_cast<T>(total);
      }
    };
    out.submit(launch, 1, 1, [] { return py::none(); });
  });
}

// The largest of each batch element's entries, or NaN if one of them is.
inline void record_largest(py::handle source, py::handle target) {
  const Argument in(source, "source"), out(target, "target");
  require(in.is_placeholder() && out.is_placeholder() && in.size() > 0,
          "only placeholders are searched here");
  with_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    const auto launch = [all = in.as<const T>(in.size()), size = in.size(),
                         result = out.as<T>(1)](const Frame& frame) {
      for (int64_t element = 0; element < frame.batch; ++element) {
        const T* x = all(frame) + element * size;
        T most = x[0];
        for (int64_t i = 1; i < size; ++i) most = x[i] > most || x[i] != x[i] ? x[i] : most;
        result(frame)[element] = most;
      }
    };
    out.submit(launch, 1, 1, [] { return py::none(); });
  });
}

inline Runner* make_runner(const std::vector<std::tuple<int64_t, int, int>>& arrays,
                           const std::vector<std::tuple<py::object, int, int, int>>& commands,
                           std::vector<int> constants, const std::vector<std::pair<int, int>>& fields,
                           double discard, int64_t lanes) {
  std::vector<Array> memory;
  std::vector<Command> list;
  std::vector<Field> state;
  for (const auto& [bytes, first, last] : arrays) memory.push_back({bytes, first, last});
  for (const auto& [launch, condition, target, stage] : commands)
    list.push_back({launch.is_none() ? Launch() : *launch.cast<py::capsule>().get_pointer<Launch>(),
                    condition, target, stage});
  for (const auto& [before, after] : fields) state.push_back({before, after});
  return new Runner(std::move(memory), std::move(list), std::move(constants), std::move(state), discard,
                    lanes);
}

inline std::vector<double> run_job(const Runner& runner, const py::list& constants, const py::list& starts,
                                   const py::list& results, int64_t batch,
                                   const py::array_t<int64_t, py::array::c_style>& elements, int64_t steps,
                                   int threads) {
  require(constants.size() == runner.constants.size() && starts.size() == runner.fields.size() &&
              results.size() == starts.size() && threads > 0,
          "the arguments are not those that were recorded");
  const auto rows = [&](py::handle tensor, int array, bool may_share) {
    const Buffer buffer(tensor, "an argument");
    const int64_t bytes = runner.arrays[array].bytes;
    const bool shared = may_share && batch > 1 && buffer.bytes() == bytes;
    require(shared || buffer.bytes() == batch * bytes, "an argument has another size than was recorded");
    return Rows{static_cast<char*>(buffer.data()), shared};
  };
  Job job{{}, {}, {}, elements.data(), elements.size(), steps, threads, [] {
            py::gil_scoped_acquire held;
            if (PyErr_CheckSignals()) throw py::error_already_set();
          }};
  for (size_t i = 0; i < constants.size(); ++i)
    job.constants.push_back(rows(constants[i], runner.constants[i], true));
  for (size_t i = 0; i < starts.size(); ++i) {
    job.starts.push_back(rows(starts[i], runner.fields[i].before, true));
    job.results.push_back(rows(results[i], runner.fields[i].before, false).data);
  }
  for (int64_t i = 0; i < job.count; ++i)
    require(job.elements[i] >= 0 && job.elements[i] < batch, "a batch element is out of range");
  py::gil_scoped_release released;
  return runner.run(job);
}

inline void bind_runner(py::module_& module) {
  module.def("record_copy", record_copy);
  module.def("record_select", record_select);
  module.def("record_sum", record_sum);
  module.def("record_largest", record_largest);
  py::class_<Runner>(module, "Runner").def(py::init(&make_runner)).def("run", run_job);
}

}  // namespace solver::program
