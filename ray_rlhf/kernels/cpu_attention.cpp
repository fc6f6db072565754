// `paged_attention` for a CPU. cpu_attention.py defines T, PAGE and the layer's sizes before this.

#define UNROLLED _Pragma("GCC unroll 16")  // so that the arrays of vectors stay in registers

using Vec = at::vec::Vectorized<float>;
constexpr int LANES = Vec::size(), GROUP = HEADS / KV_HEADS;
constexpr int KEY_VECS = (KEY_WIDTH + LANES - 1) / LANES;
constexpr int VALUE_VECS = (VALUE_WIDTH + LANES - 1) / LANES;

template <int WIDTH>
C10_ALWAYS_INLINE Vec load(const T* from, int vec) {
  const int count = std::min<int>(LANES, WIDTH - vec * LANES);
  return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(from + vec * LANES, count));
}

C10_ALWAYS_INLINE float sum(Vec terms) {
  return at::vec::vec_reduce_all<float>([](Vec& a, Vec& b) { return a + b; }, terms);
}

// The weights push the cache out of the CPU's own, and it cannot guess which page comes next.
template <int WIDTH>
C10_ALWAYS_INLINE void prefetch(const T* from) {
  UNROLLED for (int at = 0; at < WIDTH; at += 64 / sizeof(T)) __builtin_prefetch(from + at);
}

// Turns scores into weights that are not normalised, and returns their sum.
static float exponentiate(float* scores, int64_t count) {
  const Vec top(at::vec::reduce_all<float>(
      [](Vec a, Vec b) { return at::vec::maximum(a, b); }, scores, count));
  at::vec::map([&](Vec score) { return (score - top).exp(); }, scores, scores, count);
  return at::vec::reduce_all<float>([](Vec a, Vec b) { return a + b; }, scores, count);
}

// The new tokens are [rows, heads, width], and the cache is [KV heads, slots, width].
extern "C" void kernel(
    const T* query, const T* key, const T* value, T* keys, T* values, const int32_t* table,
    const int64_t* positions, T* output, int64_t rows, int64_t table_width, int64_t slots,
    int64_t window, float scale) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < rows * KV_HEADS; task++) {
    const int64_t row = task / KV_HEADS, last = positions[row];
    const int64_t first = window ? std::max<int64_t>(last + 1 - window, 0) : 0;
    const int64_t count = last + 1 - first;
    const auto slot = [&](int64_t token) {
      return task % KV_HEADS * slots + table[row * table_width + token / PAGE] * PAGE + token % PAGE;
    };
    std::copy_n(key + task * KEY_WIDTH, KEY_WIDTH, keys + slot(last) * KEY_WIDTH);
    std::copy_n(value + task * VALUE_WIDTH, VALUE_WIDTH, values + slot(last) * VALUE_WIDTH);

    Vec queries[GROUP][KEY_VECS];
    UNROLLED for (int head = 0; head < GROUP; head++)
      UNROLLED for (int vec = 0; vec < KEY_VECS; vec++)
        queries[head][vec] =
            load<KEY_WIDTH>(query + (task * GROUP + head) * KEY_WIDTH, vec) * Vec(scale);

    std::vector<float> scores(GROUP * count);
    for (int64_t seen = 0; seen < count; seen++) {
      const T* own = keys + slot(first + seen) * KEY_WIDTH;
      prefetch<KEY_WIDTH>(keys + slot(std::min(first + seen + PAGE, last)) * KEY_WIDTH);
      prefetch<VALUE_WIDTH>(values + slot(first + seen) * VALUE_WIDTH);
      Vec products[GROUP];
      std::fill_n(products, GROUP, Vec(0));
      UNROLLED for (int vec = 0; vec < KEY_VECS; vec++) {
        const Vec part = load<KEY_WIDTH>(own, vec);
        UNROLLED for (int head = 0; head < GROUP; head++)
          products[head] = at::vec::fmadd(queries[head][vec], part, products[head]);
      }
      UNROLLED for (int head = 0; head < GROUP; head++) scores[head * count + seen] = sum(products[head]);
    }

    float totals[GROUP];
    UNROLLED for (int head = 0; head < GROUP; head++)
      totals[head] = exponentiate(&scores[head * count], count);

    Vec sums[GROUP][VALUE_VECS];
    std::fill_n(&sums[0][0], GROUP * VALUE_VECS, Vec(0));
    for (int64_t seen = 0; seen < count; seen++) {
      const T* own = values + slot(first + seen) * VALUE_WIDTH;
      UNROLLED for (int vec = 0; vec < VALUE_VECS; vec++) {
        const Vec part = load<VALUE_WIDTH>(own, vec);
        UNROLLED for (int head = 0; head < GROUP; head++)
          sums[head][vec] = at::vec::fmadd(Vec(scores[head * count + seen]), part, sums[head][vec]);
      }
    }
    UNROLLED for (int head = 0; head < GROUP; head++)
      UNROLLED for (int vec = 0; vec < VALUE_VECS; vec++)
        at::vec::convert<T>(sums[head][vec] / Vec(totals[head]))
            .store(output + (task * GROUP + head) * VALUE_WIDTH + vec * LANES,
                   std::min<int>(LANES, VALUE_WIDTH - vec * LANES));
  }
}
