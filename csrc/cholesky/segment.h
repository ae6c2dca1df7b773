// A few consecutive values in registers: one block's part of a row. Compiled once for each instruction set.
//
// Blocks have sizes such as 3, 6 and 9, which fill no whole number of vectors, and a masked store is slow
// without AVX-512. So a segment has a length known to the compiler, and consists of ever narrower vectors.

#define SOLVER_INLINE_LAMBDA __attribute__((always_inline))

template <class T, int kCount>
struct Pack {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(kCount * sizeof(T)), aligned(sizeof(T))));
};
template <class T>
struct Pack<T, 1> {
  using type = T;
  using unaligned = T;
};

constexpr int floor_power_of_two(int n) { return n < 2 ? 1 : 2 * floor_power_of_two(n / 2); }

template <class T, int kLength>
struct Segment {
  static constexpr int kHead = floor_power_of_two(kLength < kLanes<T> ? kLength : kLanes<T>);
  using Head = typename Pack<T, kHead>::type;
  using Tail = Segment<T, kLength - kHead>;
  Head head;
  Tail tail;

  template <class From>
  static SOLVER_INLINE Segment at(const From* p) {
    const auto values = *reinterpret_cast<const typename Pack<From, kHead>::unaligned*>(p);
    if constexpr (kHead == 1)
      return {values, {}};
    else
      return {__builtin_convertvector(values, Head), Tail::at(p + kHead)};
  }
  SOLVER_INLINE void store(T* p) const {
    *reinterpret_cast<typename Pack<T, kHead>::unaligned*>(p) = head;
    tail.store(p + kHead);
  }
  SOLVER_INLINE T sum() const {
    if constexpr (kHead == 1)
      return head;
    else if constexpr (kHead == kLength)
      return sum_lanes<T, sizeof(Head)>(head);
    else
      return sum_lanes<T, sizeof(Head)>(head) + tail.sum();
  }
  // Adds each vector of `other` to the one of its width, which must exist.
  template <int kOther>
  SOLVER_INLINE void accumulate(const Segment<T, kOther>& other) {
    if constexpr (kOther == 0) {
    } else if constexpr (Segment<T, kOther>::kHead == kHead) {
      head += other.head;
      accumulate(other.tail);
    } else {
      tail.accumulate(other);
    }
  }
  SOLVER_INLINE Segment operator+(const Segment& b) const { return {head + b.head, tail + b.tail}; }
  SOLVER_INLINE Segment operator-(const Segment& b) const { return {head - b.head, tail - b.tail}; }
  SOLVER_INLINE Segment operator*(const Segment& b) const { return {head * b.head, tail * b.tail}; }
  SOLVER_INLINE Segment operator*(T b) const { return {head * b, tail * b}; }
  SOLVER_INLINE void operator+=(const Segment& b) { *this = *this + b; }
};

template <class T>
struct Segment<T, 0> {
  static SOLVER_INLINE Segment at(const void*) { return {}; }
  SOLVER_INLINE void store(T*) const {}
  SOLVER_INLINE Segment operator+(Segment) const { return {}; }
  SOLVER_INLINE Segment operator-(Segment) const { return {}; }
  SOLVER_INLINE Segment operator*(Segment) const { return {}; }
  SOLVER_INLINE Segment operator*(T) const { return {}; }
};

// Has a vector of each width, so it can accumulate segments of any length.
template <class T>
using Accumulator = Segment<T, 2 * kLanes<T> - 1>;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls work(start, Constant<length>), for a length from 1 to kMost.
template <int kMost, class Work>
SOLVER_INLINE void with_length(int start, int length, Work&& work) {
  if (length == kMost) return work(start, Constant<kMost>());
  if constexpr (kMost > 1) with_length<kMost - 1>(start, length, work);
}

// Cuts [0, size) into segments, and calls work(start, Constant<length>) for each. A camera is one segment.
template <class Work>
SOLVER_INLINE void for_segments(int size, Work&& work) {
  constexpr int kCamera = 9, kWhole = 8;  // The other segments fill whole vectors.
  for (int start = 0, length; start < size; start += length) {
    length = size - start <= kCamera ? size - start : kWhole;
    with_length<kCamera>(start, length, work);
  }
}

// The segments of this many rows fit in the registers together.
constexpr int kMostRows = 3;

// Cuts [0, count) likewise, into pieces of up to kMostRows.
template <class Work>
SOLVER_INLINE void for_rows(int count, Work&& work) {
  for (int start = 0; start < count; start += kMostRows)
    with_length<kMostRows>(start, std::min(kMostRows, count - start), work);
}

// For j < count, adds kSign * sum_k a(k, :) * b(k, j) to the segment at target(j), where k < kDepth.
template <class T, int kLength, int kDepth, int kSign, class From, class Target>
SOLVER_INLINE void add_outer_products(const From* a, int64_t a_stride, const From* b, int64_t b_stride,
                                      int count, Target&& target) {
  using Row = Segment<T, kLength>;
  Row rows[kDepth];
  SOLVER_UNROLL for (int k = 0; k < kDepth; ++k) rows[k] = Row::at(a + k * a_stride);
  for (int j = 0; j < count; ++j) {
    T* out = target(j);
    Row sum = Row::at(out);
    SOLVER_UNROLL for (int k = 0; k < kDepth; ++k) {
      const Row term = rows[k] * T{b[k * b_stride + j]};
      sum = kSign > 0 ? sum + term : sum - term;
    }
    sum.store(out);
  }
}

SOLVER_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(from) + i);
}
