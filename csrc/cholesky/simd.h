// Vectors, and access to some of their lanes. Compiled once for each instruction set: see for_each_isa.h.

#define SOLVER_INLINE inline __attribute__((always_inline))
#define SOLVER_UNROLL _Pragma("GCC unroll 16")

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
SOLVER_INLINE Vector<T> load(const T* p) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(p);
}

template <class T>
SOLVER_INLINE void store(T* p, Vector<T> v) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(p) = v;
}

// Lanes [begin, end). Memory behind the other lanes is not touched, and they load as zero.
#if SOLVER_VECTOR_BYTES == 64

struct Lanes {
  uint16_t mask;
  Lanes() = default;
  SOLVER_INLINE Lanes(int begin, int end) : mask(static_cast<uint16_t>((1u << end) - (1u << begin))) {}
};
SOLVER_INLINE Vector<double> load(const double* p, Lanes l) { return _mm512_maskz_loadu_pd(l.mask, p); }
SOLVER_INLINE Vector<float> load(const float* p, Lanes l) { return _mm512_maskz_loadu_ps(l.mask, p); }
SOLVER_INLINE void store(double* p, Vector<double> v, Lanes l) { _mm512_mask_storeu_pd(p, l.mask, v); }
SOLVER_INLINE void store(float* p, Vector<float> v, Lanes l) { _mm512_mask_storeu_ps(p, l.mask, v); }

#else

struct Lanes {
  int begin, end;
  Lanes() = default;
  SOLVER_INLINE Lanes(int begin, int end) : begin(begin), end(end) {}
};

template <class T>
SOLVER_INLINE Vector<T> load(const T* p, Lanes l) {
#if SOLVER_VECTOR_BYTES == 32
  if constexpr (sizeof(T) == 8) {
    constexpr __v4di lane = {0, 1, 2, 3};
    return _mm256_maskload_pd(p, (__m256i)((lane >= l.begin) & (lane < l.end)));
  } else {
    constexpr __v8si lane = {0, 1, 2, 3, 4, 5, 6, 7};
    return _mm256_maskload_ps(p, (__m256i)((lane >= l.begin) & (lane < l.end)));
  }
#else
  if (l.end - l.begin == kLanes<T>) return load(p);
  Vector<T> v{};
  SOLVER_UNROLL for (int i = 0; i < kLanes<T>; ++i) v[i] = i >= l.begin && i < l.end ? p[i] : T(0);
  return v;
#endif
}

template <class T>
SOLVER_INLINE void store(T* p, Vector<T> v, Lanes l) {
  if (l.end - l.begin == kLanes<T>) return store(p, v);
  SOLVER_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i >= l.begin && i < l.end) p[i] = v[i];
  }
}

#endif

template <class T>
SOLVER_INLINE Lanes first_lanes(int count) {
  return Lanes(0, count < kLanes<T> ? count : kLanes<T>);
}

// By halves, each of which stays in a register.
template <class T, int kBytes = kVectorBytes, class V>
SOLVER_INLINE T sum_lanes(V v) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return v[0] + v[1];
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    std::memcpy(halves, &v, kBytes);
    return sum_lanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

// A float32 sum takes this many terms in a row. The runs are joined by Kahan's compensated summation, so that
// the rounding error does not grow with the number of terms.
constexpr int kTermsInRun = 64;
template <class T>
constexpr bool kCompensated = std::is_same_v<T, float>;

// Adds a run to `total`, and gives what rounding left out of it, which starts the next run.
template <class V>
SOLVER_INLINE V add_run(V& total, V run) {
  const V before = total;
  total += run;
  return run - (total - before);
}

// Calls Kernel<T, min(count, kMax)>::run, whose loops the compiler can then unroll into registers.
template <template <class, int> class Kernel, class T, int kMax, class... Args>
SOLVER_INLINE void with_count(int count, Args&&... args) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<Kernel, T, kMax - 1>(count, args...);
  }
  Kernel<T, kMax>::run(args...);
}
