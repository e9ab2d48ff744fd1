// What stands before the runtime and before each compiled function: its types, and maths in forms that vectorize.
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LOOP static __attribute__((noinline)) void
#define FOR(i, n) for (Index i = 0; i < (n); i++)

typedef int64_t Index;

#ifdef __AVX512F__
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

// c (m, n) = a (m, k) b (k, n), where a and b have any strides. With `add`, it is added to c.
#define MATRICES Index m, Index n, Index k, float *a, Index ai, Index ak, float *b, Index bk, Index bj, float *c, int add
typedef void Product(MATRICES);

// A chain of loops, and the piece of the rows to take through it. A phase's tasks run in any order, on any thread.
typedef struct {
    void (*chain)(void **buffers, char *scratch, Index piece);
    Index piece;
} Task;
typedef void Share(const Task *tasks, int count, void **buffers, Index scratch_lines, int threads);

#define RUN int run(Share *share, Product *given, int threads, void **p, int phase, int end)
#define CHAIN(name) static void name(void **p, char *scratch, Index piece)
#define AT(pointer, bytes) (void *)((intptr_t)(pointer) + (bytes))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define STEPS(rows, pieces, step)                                                           \
    Index start = rows * piece / pieces, end = rows * (piece + 1) / pieces;                 \
    for (Index first = start, last; last = LEAST(first + step, end), first < end; first = last)

INLINE float sum_of(const float *x, Index n) {
    typedef float Four __attribute__((vector_size(16)));
    union { Vector whole; Four parts[LANES / 4]; } sums = {{0}};
    FOR(i, n / LANES) sums.whole += ((Vector *)x)[i];
    Four four = sums.parts[0] + sums.parts[1];
    if (LANES == 16) four += sums.parts[LANES / 8] + sums.parts[LANES / 4 - 1];
    float sum = n < LANES ? 0 : (four[0] + four[2]) + (four[1] + four[3]);
    _Pragma("GCC unroll 16") FOR(i, n % LANES) sum += x[n - n % LANES + i];
    return sum;
}

// These clamp in integers, which takes one instruction. Floats take several, for the sake of NaN.
typedef union { float f; int32_t bits; } Float;
#define MOST(a, b) ((a) > (b) ? (a) : (b))

INLINE float within(float x, float limit) {
    Float y = {x}, size = {limit};
    y.bits = LEAST(y.bits & INT32_MAX, size.bits) | (y.bits & INT32_MIN);
    return y.f;
}

// Splits e^x into 2^n e^r. It gives 2^n, which is 0 below the least normal float, and leaves r in x.
INLINE float take_twos(float *x) {
    Float rounder = {12582912.f}, n = {*x * 1.44269504f + rounder.f};  // adding 1.5 * 2^23 rounds
    n.bits = MOST(n.bits, rounder.bits - 127);
    n.bits = LEAST(n.bits, rounder.bits + 127);
    *x = *x - (n.f - rounder.f) * 0.693359375f + (n.f - rounder.f) * 2.12194440e-4f;
    n.bits = (uint32_t)(n.bits + 127) << 23;
    return n.f;
}

INLINE float exp_less(float x, float less) {
    float r = within(x, 89), twos = take_twos(&r), r2 = r * r;
    float late = 1 / 24.f + r * (1 / 120.f) + r2 * (1 / 720.f + r * (1 / 5040.f));
    float p = r + r2 * (.5f + r * (1 / 6.f)) + r2 * r2 * late;
    return x != x ? x : twos * p + (twos - less);
}

INLINE float logistic(float x) { return 1 / (1 + exp_less(-x, 0)); }

// (e^2x - 1) / (e^2x + 1), where e^r is its Pade approximant (even + odd) / (even - odd): one division serves both.
INLINE float hyperbolic(float x) {
    float r = 2 * within(x, 10), twos = take_twos(&r), even = 120 + 12 * r * r, odd = r * (60 + r * r);
    return x != x ? x : ((twos - 1) * even + (twos + 1) * odd) / ((twos + 1) * even + (twos - 1) * odd);
}

INLINE float power(float x, float y) {
    return y == 3 ? x * x * x : y == .5f ? sqrtf(x) : y == -.5f ? 1 / sqrtf(x) : y == -1 ? 1 / x : powf(x, y);
}

// Six steps of the recurrence, then the asymptotic series. A negative x is reflected.
INLINE float digamma(float x) {
    float y = x < 0 ? 1 - x : x, steps = 0, r = 1 / (y + 6), s = r * r;
    FOR(i, 6) steps += 1 / (y + i);
    float sum = logf(y + 6) - r / 2 - s * (1 / 12.f - s * (1 / 120.f - s / 252)) - steps;
    return x >= 0 ? sum : x == floorf(x) ? NAN : sum - M_PI / tan(M_PI * x);
}

INLINE float trigamma(float x) {
    float y = x < 0 ? 1 - x : x, steps = 0, r = 1 / (y + 6), s = r * r;
    FOR(i, 6) steps += 1 / ((y + i) * (y + i));
    float sum = steps + r + s / 2 + r * s * (1 / 6.f - s * (1 / 30.f - s / 42));
    return x >= 0 ? sum : pow(M_PI / sin(M_PI * x), 2) - sum;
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
