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
inline void record_copy(py::handle source, py::handle first, py::handle target, py::handle place,
                        py::handle entries, int64_t repeat) {
  const Argument in(source, "source"), out(target, "target");
  const std::array sizes{size_from(first), size_from(place), size_from(entries)};
  require(in.is_placeholder() && out.is_placeholder(), "only placeholders are copied here");
  with_any_dtype(in, [&](auto in_zero) {
    with_any_dtype(out, [&](auto out_zero) {
      using In = decltype(in_zero);
      using Out = decltype(out_zero);
      record(target, [=](const Binding& binding) {
        const int64_t from = sizes[0](binding), to = sizes[1](binding), count = sizes[2](binding);
        const int64_t in_size = in.size(binding), out_size = out.size(binding);
        require(std::min({from, to, count, repeat}) >= 0 && from + count <= in_size &&
                    to + count * repeat <= out_size,
                "the copy is out of range");
        const auto a = in.as<const In>(binding, in_size);
        const auto b = out.as<Out>(binding, out_size);
        return [=](const Frame& frame) {
          const int64_t stride = a.shared(frame) ? 0 : in_size;
          const bool whole = repeat == 1 && count == stride && count == out_size;  // The rows are one run.
          const int64_t rows = whole ? 1 : frame.batch, length = whole ? count * frame.batch : count;
          for (int64_t row = 0; row < rows; ++row) {
            const In* x = a.first(frame) + row * stride + from;
            Out* y = b(frame) + row * out_size + to;
            if (repeat == 1) std::copy_n(x, length, y);
            for (int64_t i = 0; repeat > 1 && i < length; ++i) std::fill_n(y + i * repeat, repeat, Out(x[i]));
          }
        };
      });
    });
  });
}

// target = size, as a number.
inline void record_size(py::handle size, py::handle target) {
  const Argument out(target, "target");
  with_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    record(target, [out, size = size_from(size)](const Binding& binding) {
      return [value = T(size(binding)), result = out.as<T>(binding, 1)](const Frame& frame) {
        std::fill_n(result(frame), frame.batch, value);
      };
    });
  });
}

// target = mask ? chosen : other, where each entry of the mask decides an equal share. A choice has the
// target's size, or is a single entry, which may be a tensor's. It may also be the target itself.
inline void record_select(py::handle mask, py::handle chosen, py::handle other, py::handle target) {
  const Argument flags(mask, "mask"), first(chosen, "a choice"), second(other, "a choice"),
      out(target, "target");
  require(flags.is_placeholder() && out.is_placeholder(), "the mask and the target must be placeholders");
  const auto kept = [](const Argument& x, py::handle object) {
    return x.is_placeholder() ? py::handle(Py_None) : object;
  };
  with_any_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    const auto call = [=](const Binding& binding) {
      const int64_t size = out.size(binding), shares = flags.size(binding);
      require(shares > 0 && size % shares == 0, "the mask does not fit the target");
      const auto choice = [&](const Argument& x) {
        const int64_t entries = x.size(binding) == 1 ? 1 : size;
        return std::pair(x.as<const T>(binding, entries), entries);
      };
      return [size, shares, share = size / shares, deciding = flags.as<const bool>(binding, shares),
              result = out.as<T>(binding, size),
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
    };
    record(target, call, py::make_tuple(kept(first, chosen), kept(second, other)));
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
    record(target, [out, all = arguments(sources, "source")](const Binding& binding) {
      std::vector<std::pair<Pointer<const T>, int64_t>> parts;
      for (const Argument& in : all) {
        require(in.is_placeholder() && out.is_placeholder(), "only placeholders are summed here");
        parts.push_back({in.as<const T>(binding, in.size(binding)), in.size(binding)});
      }
      return [parts = std::move(parts), result = out.as<T>(binding, 1)](const Frame& frame) {
        for (int64_t element = 0; element < frame.batch; ++element) {
          double total = 0;
          for (const auto& [part, size] : parts) total += sum_of(part(frame) + element * size, size);
          result(frame)[element] = static_cast<T>(total);
        }
      };
    });
  });
}

// The largest of each batch element's entries, or NaN if one of them is.
inline void record_largest(py::handle source, py::handle target) {
  const Argument in(source, "source"), out(target, "target");
  with_dtype(out, [&](auto zero) {
    using T = decltype(zero);
    record(target, [=](const Binding& binding) {
      const int64_t size = in.size(binding);
      require(in.is_placeholder() && out.is_placeholder() && size > 0, "only placeholders are searched here");
      return [size, all = in.as<const T>(binding, size), result = out.as<T>(binding, 1)](const Frame& frame) {
        for (int64_t element = 0; element < frame.batch; ++element) {
          const T* x = all(frame) + element * size;
          T most = x[0];
          for (int64_t i = 1; i < size; ++i) most = x[i] > most || x[i] != x[i] ? x[i] : most;
          result(frame)[element] = most;
        }
      };
    });
  });
}

inline Recording make_recording(const std::vector<std::tuple<py::object, int, int>>& arrays,
                                const std::vector<std::tuple<py::object, int, int, int>>& commands,
                                std::vector<int> constants, const std::vector<std::pair<int, int>>& fields,
                                double discard) {
  Recording recording{{}, {}, std::move(constants), {}, discard};
  for (const auto& [bytes, first, last] : arrays) recording.arrays.push_back({size_from(bytes), first, last});
  for (const auto& [call, condition, target, stage] : commands)
    recording.commands.push_back(
        {call.is_none() ? Unbound() : *call.cast<py::capsule>().get_pointer<Unbound>(), condition, target,
         stage});
  for (const auto& [before, after] : fields) recording.fields.push_back({before, after});
  return recording;
}

// The caller keeps the indices and the analysis alive.
inline Runner* make_runner(const Recording& recording, std::vector<int64_t> counts, const py::list& indices,
                           const std::optional<py::capsule>& analysis) {
  Binding binding{std::move(counts), {}, analysis ? analysis->get_pointer() : nullptr};
  for (const py::handle tensor : indices) {
    const Buffer index(tensor, "an index");
    binding.indices.push_back({index.as<const int64_t>(index.size()), index.size()});
  }
  return new Runner(recording, std::move(binding));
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
  module.def("record_size", record_size);
  module.def("record_select", record_select);
  module.def("record_sum", record_sum);
  module.def("record_largest", record_largest);
  py::class_<Recording>(module, "Recording").def(py::init(&make_recording));
  py::class_<Runner>(module, "Runner").def(py::init(&make_runner)).def("run", run_job);
}

}  // namespace solver::program
