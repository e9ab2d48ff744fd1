// What all compiled functions share: the matrix product, and the threads. It follows prelude.c.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
typedef float Vector __attribute__((vector_size(4 * LANES))), Four __attribute__((vector_size(16)));

#define EACH(i, n) _Pragma("GCC unroll 6") FOR(i, n)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define COLUMNS _Pragma("omp simd") for (int j = 0; j < width * LANES; j++) if (j < columns)

// A panel of b is laid out side by side. Then six rows of `width` vectors of c stay in registers.
INLINE void tiles(const int width, MATRICES) {
    Vector panel[128 * VECTORS], tile[6][VECTORS], sums[6][VECTORS];
    for (Index k0 = 0; k0 < k; k0 += 128) for (Index j0 = 0; j0 < n; j0 += width * LANES) {
        int depth = LEAST(128, k - k0), columns = LEAST(width * LANES, n - j0);
        float *from = b + k0 * bk + j0 * bj, *rows[6];
        if (columns < width * LANES) memset(panel, 0, depth * width * sizeof(Vector));
        if (bj == 1) FOR(l, depth) { COLUMNS ((float *)(panel + l * width))[j] = from[l * bk + j]; }
        else for (Index j = 0; j < columns; j += 4) {
            EACH(i, 4) rows[i] = from + LEAST(j + i, columns - 1) * bj;
            FOR(l, depth) ((Four *)(panel + l * width))[j / 4] =
                (Four){rows[0][l * bk], rows[1][l * bk], rows[2][l * bk], rows[3][l * bk]};
        }
        for (Index i0 = 0; i0 < m; i0 += 6) {
            EACH(i, 6) {
                rows[i] = a + LEAST(i0 + i, m - 1) * ai + k0 * ak;
                EACH(v, width) sums[i][v] = (Vector){0};
            }
            FOR(l, depth) EACH(i, 6) EACH(v, width) sums[i][v] += rows[i][l * ak] * panel[l * width + v];
            EACH(i, 6) EACH(v, width) tile[i][v] = sums[i][v];
            FOR(i, LEAST(6, m - i0)) {
                float *to = c + (i0 + i) * n + j0;
                if (k0) { COLUMNS to[j] += ((float *)tile[i])[j]; } else { COLUMNS to[j] = ((float *)tile[i])[j]; }
            }
        }
    }
}

void product(MATRICES) {
    if (n > 2 * LANES) tiles(VECTORS, m, n, k, a, ai, ak, b, bk, bj, c);
    else if (n > LANES) tiles(2, m, n, k, a, ai, ak, b, bk, bj, c);
    else tiles(1, m, n, k, a, ai, ak, b, bk, bj, c);
}

// Any thread may claim any task, and nobody waits for a thread that has claimed none, so busy cores cost little.
// The caller claims from the front and its helpers from the back, so that rows tend to stay on one core.
static const Task *tasks;
static void **buffers;
static _Atomic uint64_t unclaimed;  // the first task in the high half, and the end in the low half
static _Atomic int unfinished, sleepers;
static int helpers;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call = PTHREAD_COND_INITIALIZER;

static int claim(int from_front) {
    uint64_t range = unclaimed;
    uint32_t first = range >> 32, end = range;
    if (first >= end) return 0;
    if (atomic_compare_exchange_weak(&unclaimed, &range, from_front ? range + (1ull << 32) : range - 1)) {
        const Task *task = tasks + (from_front ? first : end - 1);
        task->chain(buffers, task->first, task->last);
        unfinished--;
    }
    return 1;
}

static void *help(void *unused) {
    for (;;) {
        for (int idle = 1; idle < 1000000; idle = claim(0) ? 1 : idle + 1) if (idle % 20000 == 0) sched_yield();
        pthread_mutex_lock(&lock);
        sleepers++;
        pthread_cond_wait(&call, &lock);
        sleepers--;
        pthread_mutex_unlock(&lock);
    }
}

static void forget_helpers(void) {  // a fork has none of them
    helpers = sleepers = 0;
    pthread_mutex_init(&lock, 0);
    pthread_cond_init(&call, 0);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_helpers); }

void share(const Task *given, int count, void **pointers, int threads) {
    if (threads == 1 || count == 1) {
        FOR(i, count) given[i].chain(pointers, given[i].first, given[i].last);
        return;
    }
    for (pthread_t thread; helpers + 1 < LEAST(threads, count); helpers++) pthread_create(&thread, 0, help, 0);
    tasks = given, buffers = pointers, unfinished = count, unclaimed = count;
    if (sleepers) pthread_cond_broadcast(&call);
    for (int idle = 1; unfinished; idle++) if (!claim(1) && idle % 20000 == 0) sched_yield();
}
