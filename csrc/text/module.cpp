// Splits text into words and reads those that are decimal numbers. NumPy's parsers are several times slower
// on the short numbers that fill pose graph files.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace py = pybind11;

namespace solver {
namespace {

constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
constexpr double kPowersOfTen[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                   1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Steps over a sign, and tells whether it was a minus.
bool take_sign(const char*& at, const char* end) {
  return at < end && (*at == '-' || *at == '+') && *at++ == '-';
}

// Appends digits to `number`, which wraps around after 19 of them, and tells how many there were.
int64_t take_digits(const char*& at, const char* end, uint64_t& number) {
  const char* begin = at;
  for (; at < end && is_digit(*at); ++at) number = 10 * number + (*at - '0');
  return at - begin;
}

double read_slowly(const char* begin, const char* end) {
#ifdef __cpp_lib_to_chars
  double value = kNotANumber;
  std::from_chars(begin, end, value);
  return value;
#else
  const std::string word(begin, end);
  char* stop = nullptr;
  const double value = std::strtod(word.c_str(), &stop);
  return *stop ? kNotANumber : value;  // It stops early in a locale with a decimal comma.
#endif
}

double read_number(const char* at, const char* end) {
  const double sign = take_sign(at, end) ? -1 : 1;
  const char* begin = at;
  uint64_t mantissa = 0, exponent = 0;
  const int64_t whole = take_digits(at, end, mantissa);
  const int64_t fraction = at < end && *at == '.' ? take_digits(++at, end, mantissa) : 0;
  if (whole + fraction == 0) return kNotANumber;
  int64_t power = -fraction, exponent_digits = 0;
  if (at < end && (*at == 'e' || *at == 'E')) {
    const bool negative = take_sign(++at, end);
    exponent_digits = take_digits(at, end, exponent);
    if (exponent_digits == 0) return kNotANumber;
    if (exponent_digits <= 4) power += negative ? -int64_t(exponent) : int64_t(exponent);
  }
  if (at != end) return kNotANumber;
  if (whole + fraction > 19 || exponent_digits > 4 || mantissa > uint64_t{1} << 53 || power < -22 ||
      power > 22)
    return sign * read_slowly(begin, end);
  // Both operands are exact, so the one operation rounds correctly (Clinger's fast path).
  return sign *
         (power < 0 ? double(mantissa) / kPowersOfTen[-power] : double(mantissa) * kPowersOfTen[power]);
}

template <class T>
py::array_t<T> to_array(const std::vector<T>& values) {
  return py::array_t<T>(values.size(), values.data());
}

py::tuple scan(const py::bytes& data) {
  const std::string_view text = data;
  if (text.size() > std::numeric_limits<int32_t>::max())
    throw std::invalid_argument("scan takes less than 2 GiB");
  std::vector<double> values;
  std::vector<int32_t> spans, firsts, lines;
  {
    py::gil_scoped_release unlocked;
    values.reserve(text.size() / 2 + 1);
    spans.reserve(text.size() + 2);
    const char *const begin = text.data(), *const end = begin + text.size();
    int32_t line = 0;
    for (const char* at = begin; at < end;) {
      if (is_space(*at)) {
        line += *at++ == '\n';
        continue;
      }
      const char* word = at;
      while (at < end && !is_space(*at)) ++at;
      if (lines.empty() || lines.back() != line) {
        lines.push_back(line);
        firsts.push_back(values.size());
      }
      values.push_back(read_number(word, at));
      spans.push_back(word - begin);
      spans.push_back(at - begin);
    }
  }
  return py::make_tuple(to_array(values), to_array(spans), to_array(firsts), to_array(lines));
}

}  // namespace
}  // namespace solver

PYBIND11_MODULE(_native, module) { module.def("scan", &solver::scan); }
