// What stands before the runtime and before each compiled function: its types, and maths in forms that vectorize.
#include <float.h>
#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define LOOP static __attribute__((noinline)) void
#define FOR(i, n) for (Index i = 0; i < (n); i++)

typedef int64_t Index;

// c (m, n) = a (m, k) b (k, n), where a and b have any strides.
#define MATRICES Index m, Index n, Index k, float *a, Index ai, Index ak, float *b, Index bk, Index bj, float *c
typedef void Product(MATRICES);

// A chain of loops, and the rows to take through it. The tasks of one phase may run in any order, on any thread.
typedef struct {
    void (*chain)(void **buffers, Index first, Index last);
    Index first, last;
} Task;
typedef void Share(const Task *tasks, int count, void **buffers, int threads);

// e^x - less = 2^n e^r - less. Below the least normal float, e^x is 0.
INLINE float exp_less(float x, float less) {
    float y = x < -87.3f ? -87.3f : x > 88.8f ? 88.8f : x, whole = y > 88 ? 88 : y;
    float shifted = whole * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // adding 1.5 * 2^23 rounds
    float r = y - n * 0.693359375f + n * 2.12194440e-4f;
    float p = r + r * r * (.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f))))));
    union { float f; uint32_t bits; } two_to_n = {shifted};
    two_to_n.bits = (two_to_n.bits + 127) << 23;
    return x < -87.3f ? 0 - less : two_to_n.f * p + (two_to_n.f - less);
}

INLINE float logistic(float x) { return 1 / (1 + exp_less(-x, 0)); }

INLINE float hyperbolic(float x) {
    float e = exp_less(2 * (x > 20 ? 20 : x), 1);
    return e / (e + 2);
}

INLINE float power(float x, float y) {
    return y == 3 ? x * x * x : y == .5f ? sqrtf(x) : y == -.5f ? 1 / sqrtf(x) : y == -1 ? 1 / x : powf(x, y);
}

// As torch's, these give NaN if either is NaN.
INLINE float lesser(float x, float y) { return (x < y) | (x != x) ? x : y; }
INLINE float greater(float x, float y) { return (x > y) | (x != x) ? x : y; }

#ifndef RUNTIME
static Product *product;
static int bad_index;

INLINE Index checked_row(Index row, Index rows) {
    if (row >= -rows && row < rows) return row < 0 ? row + rows : row;
    bad_index = 1;
    return 0;
}
#endif
