// Tail-biting Viterbi search over EXL3's bitshift trellis.
//
// A state is a window of 16 bits that moves on by K bits a step, and a node is the 16 - K bits that two neighbouring
// windows share. State s leads from node s >> K to node s mod 2^(16 - K), at the cost (value[s] - target)^2.
//
// Costs are saturating 16-bit integers, so a vector holds twice as many as of floats. No back pointer is kept in the
// inner loop: each step's costs are, and the way back repeats the few comparisons that it needs.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#include "../kernels/cpu/src/x86.h"
#include "buffer.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define HAS_AVX2_KERNEL
#endif

namespace {

constexpr int STATES = 1 << 16;
constexpr int RING = 256;
constexpr int LANES = 16;
constexpr int UNREACHED = UINT16_MAX;

using Cost = uint16_t;

struct alignas(32) Values {
  int16_t lanes[LANES];
};

// Errors halve with each bit. Past 4 bits they are doubled as often, or their squares would round to nothing.
constexpr int doublings(int bits) { return bits > 4 ? bits - 4 : 0; }

template <int K> inline Cost extend(Cost cost, int16_t value, int16_t target) {
  const int error = std::clamp((value - target) * (1 << doublings(K)), INT16_MIN, INT16_MAX);
  return static_cast<Cost>(std::min(cost + ((error * error + (1 << 14)) >> 15), UNREACHED));
}

// A step fills `after` with each node's least cost, less `floor`, and returns the least of those. `values` is in the
// order of use: [run of 16 nodes][branch into them].
using Step = Cost (*)(const Values* values, const Cost* before, Cost* after, int16_t target, Cost floor);

template <int K> Cost step_portable(const Values* values, const Cost* before, Cost* after, int16_t target, Cost floor) {
  constexpr int NODES = STATES >> K;
  Cost least = UNREACHED;
  for (int node = 0; node < NODES; node += LANES) {
    Cost best[LANES];
    std::fill_n(best, LANES, UNREACHED);
    for (int state = node; state < STATES; state += NODES, ++values) {
      const Cost* from = before + (state >> K);
      for (int lane = 0; lane < LANES; ++lane) {
        best[lane] = std::min(best[lane], extend<K>(from[lane >> K], values->lanes[lane], target));
      }
    }
    for (int lane = 0; lane < LANES; ++lane) {
      after[node + lane] = best[lane] - floor;
      least = std::min(least, after[node + lane]);
    }
  }
  return least;
}

#ifdef HAS_AVX2_KERNEL
template <int K> __attribute__((target("avx2"))) Cost step_avx2(const Values* values, const Cost* before, Cost* after,
                                                                int16_t target, Cost floor) {
  constexpr int NODES = STATES >> K;
  Values sources;  // the two bytes of the cost that each lane starts from
  for (int lane = 0; lane < LANES; ++lane) sources.lanes[lane] = 0x0100 + 0x0202 * (lane >> K);
  const __m256i spread = _mm256_load_si256(reinterpret_cast<const __m256i*>(&sources));
  const __m256i targets = _mm256_set1_epi16(target), floors = _mm256_set1_epi16(floor);
  __m256i least = _mm256_set1_epi16(-1);
  for (int node = 0; node < NODES; node += LANES) {
    __m256i best = _mm256_set1_epi16(-1);
    const Cost* from = before + (node >> K);
#pragma GCC unroll 16
    for (int branch = 0; branch < 1 << K; ++branch, ++values, from += NODES >> K) {
      const __m128i run = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      const __m256i costs =
          K >= 4 ? _mm256_set1_epi16(*from) : _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(run), spread);
      __m256i error = _mm256_subs_epi16(_mm256_load_si256(reinterpret_cast<const __m256i*>(values)), targets);
      for (int i = 0; i < doublings(K); ++i) error = _mm256_adds_epi16(error, error);
      const __m256i square = _mm256_mulhrs_epi16(error, error);
      best = _mm256_min_epu16(best, _mm256_adds_epu16(costs, square));
    }
    best = _mm256_sub_epi16(best, floors);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(after + node), best);
    least = _mm256_min_epu16(least, best);
  }
  const __m128i halves = _mm_min_epu16(_mm256_castsi256_si128(least), _mm256_extracti128_si256(least, 1));
  return static_cast<Cost>(_mm_cvtsi128_si32(_mm_minpos_epu16(halves)));
}
#endif

template <int K> class Search {
  static constexpr int NODES = STATES >> K;
  // Paths from different starts have merged after about six windows' worth of steps.
  static constexpr int MARGIN = std::max(96 / K, 16);

 public:
  Search(const int16_t* codebook, bool vectorised) : codebook_(codebook), ordered_(STATES / LANES) {
    Values* next = ordered_.data();
    for (int node = 0; node < NODES; node += LANES) {
      for (int state = node; state < STATES; state += NODES) std::memcpy(next++, codebook + state, sizeof(Values));
    }
    // Megabytes that each call would otherwise fault in afresh. The last vector load runs past the last cost.
    thread_local std::vector<Cost> history;
    history.resize((RING + 1) * NODES + LANES);
    history_ = history.data();
#ifdef HAS_AVX2_KERNEL
    if (vectorised && qx::X86.avx2) step_ = step_avx2<K>;
#endif
  }

  // The K new bits of each of a ring's states.
  void run(const int16_t* targets, uint8_t* symbols) {
    // A short pass across the seam, free at both ends, finds the node at which the ring closes.
    int16_t seam[2 * MARGIN];
    std::copy_n(targets + RING - MARGIN, MARGIN, seam);
    std::copy_n(targets, MARGIN, seam + MARGIN);
    std::fill_n(costs(0), NODES, 0);
    advance(seam, 2 * MARGIN);
    const Cost* last = costs(2 * MARGIN);
    int node = static_cast<int>(std::min_element(last, last + NODES) - last);
    for (int i = 2 * MARGIN - 1; i >= MARGIN; --i) node = state_into(node, i, seam[i]) >> K;

    std::fill_n(costs(0), NODES, UNREACHED);
    costs(0)[node] = 0;
    advance(targets, RING);
    for (int i = RING - 1; i >= 0; --i) {
      const int state = state_into(node, i, targets[i]);
      symbols[i] = static_cast<uint8_t>(state & ((1 << K) - 1));
      node = state >> K;
    }
  }

 private:
  Cost* costs(int step) const { return history_ + step * NODES; }

  void advance(const int16_t* targets, int steps) {
    Cost floor = 0;
    for (int i = 0; i < steps; ++i) floor = step_(ordered_.data(), costs(i), costs(i + 1), targets[i], floor);
  }

  int state_into(int node, int step, int16_t target) const {
    int chosen = node, least = UNREACHED;
    for (int state = node; state < STATES; state += NODES) {
      const int cost = extend<K>(costs(step)[state >> K], codebook_[state], target);
      if (cost < least) chosen = state, least = cost;
    }
    return chosen;
  }

  const int16_t* codebook_;
  std::vector<Values> ordered_;
  Cost* history_;
  Step step_ = step_portable<K>;
};

template <int K> bool search_rings(const int16_t* codebook, const int16_t* targets, uint8_t* symbols, Py_ssize_t count,
                                   bool vectorised) {
  try {
    Search<K> search(codebook, vectorised);
    for (Py_ssize_t start = 0; start < count; start += RING) search.run(targets + start, symbols + start);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

constexpr decltype(&search_rings<1>) SEARCHES[] = {search_rings<1>, search_rings<2>, search_rings<3>, search_rings<4>,
                                                   search_rings<5>, search_rings<6>, search_rings<7>, search_rings<8>};

PyObject* search(PyObject*, PyObject* arguments) {
  PyObject *codebook_object, *targets_object, *symbols_object;
  int bits, vectorised;
  if (!PyArg_ParseTuple(arguments, "OOOip", &codebook_object, &targets_object, &symbols_object, &bits, &vectorised)) {
    return nullptr;
  }
  Buffer codebook, targets, symbols;
  if (!codebook.open(codebook_object, "codebook", "h", 0) || !targets.open(targets_object, "targets", "h", 0) ||
      !symbols.open(symbols_object, "symbols", "B", PyBUF_WRITABLE)) {
    return nullptr;
  }
  if (bits < 1 || bits > 8) return PyErr_Format(PyExc_ValueError, "a trellis has 1 to 8 bits, not %d", bits);
  if (codebook.count() != STATES || targets.count() % RING || symbols.count() != targets.count()) {
    return PyErr_Format(PyExc_ValueError, "expected %d values, rings of %d targets and a symbol for each", STATES,
                        RING);
  }
  bool finished;
  Py_BEGIN_ALLOW_THREADS;
  finished = SEARCHES[bits - 1](static_cast<const int16_t*>(codebook.buf), static_cast<const int16_t*>(targets.buf),
                                static_cast<uint8_t*>(symbols.buf), targets.count(), vectorised);
  Py_END_ALLOW_THREADS;
  if (!finished) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyMethodDef METHODS[] = {{"search", search, METH_VARARGS, "search(codebook, targets, symbols, bits, vectorised)"}, {}};
PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_viterbi", nullptr, 0, METHODS, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__viterbi() { return PyModule_Create(&MODULE); }
