// What all compiled functions share: the matrix product, and the threads. It follows prelude.c.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#ifdef __AVX512F__
enum { VECTORS = 4, DEPTH = 128 };
#define ZIP(h) h, h + 16, h + 1, h + 17, h + 2, h + 18, h + 3, h + 19, h + 4, h + 20, h + 5, h + 21, h + 6, h + 22, h + 7, h + 23
#else
enum { VECTORS = 2, DEPTH = 256 };
#define ZIP(h) h, h + 8, h + 1, h + 9, h + 2, h + 10, h + 3, h + 11
#endif
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (int __attribute__((vector_size(4 * LANES)))){__VA_ARGS__})
#endif
#define EACH(i, n) _Pragma("GCC unroll 16") FOR(i, n)
#define COLUMNS(n) _Pragma("omp simd") for (int j = 0; j < (n); j++) if (j < columns)

// Up to LANES columns of b, as one vector in each row of a panel. Where they are b's rows, squares are transposed.
static void lay_out(Vector *panel, int width, int depth, int columns, float *b, Index bk, Index bj) {
    Index l = 0;
    if (bj == 1 && columns == LANES) for (; l < depth; l++) panel[l * width] = *(Vector *)(b + l * bk);
    else if (bk == 1) for (; l + LANES <= depth; l += LANES) {
        Vector square[LANES], next[LANES];
        EACH(j, LANES) square[j] = *(Vector *)(b + LEAST(j, columns - 1) * bj + l);
        EACH(round, LANES == 16 ? 4 : 3) {
            EACH(j, LANES / 2) {
                next[2 * j] = SHUFFLE(square[j], square[j + LANES / 2], ZIP(0));
                next[2 * j + 1] = SHUFFLE(square[j], square[j + LANES / 2], ZIP(LANES / 2));
            }
            EACH(j, LANES) square[j] = next[j];
        }
        EACH(j, LANES) panel[(l + j) * width] = square[j];
    }
    for (; l < depth; l++) {
        panel[l * width] = (Vector){0};
        if (bj == 1) { COLUMNS(LANES) ((float *)(panel + l * width))[j] = b[l * bk + j]; }
        else FOR(j, columns) panel[l * width][j] = b[l * bk + j * bj];
    }
}

// Six rows of `width` vectors of c stay in registers, while a panel of b passes by.
INLINE void tiles(const int width, int columns, MATRICES) {
    _Alignas(64) Vector panel[DEPTH * VECTORS], sums[6][VECTORS], tile[6][VECTORS];
    FOR(v, width) lay_out(panel + v, width, k, LEAST(LANES, columns - v * LANES), b + v * LANES * bj, bk, bj);
    for (Index i0 = 0; i0 < m; i0 += 6) {
        float *rows[6];
        EACH(i, 6) {
            rows[i] = a + LEAST(i0 + i, m - 1) * ai;
            EACH(v, width) sums[i][v] = (Vector){0};
        }
        _Pragma("GCC unroll 2") FOR(l, k) EACH(i, 6) EACH(v, width) sums[i][v] += rows[i][l * ak] * panel[l * width + v];
        if (columns == width * LANES && i0 + 6 <= m) {
            if (add) EACH(i, 6) EACH(v, width) sums[i][v] += ((Vector *)(c + (i0 + i) * n))[v];
            EACH(i, 6) EACH(v, width) ((Vector *)(c + (i0 + i) * n))[v] = sums[i][v];
            continue;
        }
        EACH(i, 6) EACH(v, width) tile[i][v] = sums[i][v];
        FOR(i, LEAST(6, m - i0)) {
            float *to = c + (i0 + i) * n, *from = (float *)tile[i];
            if (add) { COLUMNS(width * LANES) to[j] += from[j]; } else { COLUMNS(width * LANES) to[j] = from[j]; }
        }
    }
}

void product(MATRICES) {
    for (Index k0 = 0; k0 < k; k0 += DEPTH) for (Index j0 = 0; j0 < n; j0 += VECTORS * LANES) {
        int columns = LEAST(VECTORS * LANES, n - j0), width = (columns + LANES - 1) / LANES;
#define BLOCK columns, m, n, LEAST(DEPTH, k - k0), a + k0 * ak, ai, ak, b + k0 * bk + j0 * bj, bk, bj, c + j0, add || k0
        if (width == 1) tiles(1, BLOCK);
        else if (width == 2) tiles(2, BLOCK);
        else if (VECTORS > 2 && width == 3) tiles(VECTORS - 1, BLOCK);
        else tiles(VECTORS, BLOCK);
    }
}

// Any thread may claim any task, and nobody waits for a thread that has claimed none, so busy cores cost little.
// The caller claims from the front and its helpers from the back, so that a chain tends to stay on one core.
static const Task *tasks;
static void **buffers;
static Index lines;  // of 64 bytes, that a thread needs as scratch
static _Atomic uint64_t unclaimed;  // the first task in the high half, and the end in the low half
static _Atomic int unfinished, sleepers;
static int helpers;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call = PTHREAD_COND_INITIALIZER;

static void work_on(const Task *task) {
    static _Thread_local char *scratch;
    static _Thread_local Index size;
    if (size < lines) {
        free(scratch);
        scratch = aligned_alloc(64, 64 * (size = lines));
    }
    task->chain(buffers, scratch, task->piece);
}

static int claim(int from_front) {
    uint64_t range = unclaimed;
    uint32_t first = range >> 32, end = range;
    if (first >= end) return 0;
    if (atomic_compare_exchange_weak(&unclaimed, &range, from_front ? range + (1ull << 32) : range - 1)) {
        work_on(tasks + (from_front ? first : end - 1));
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

void share(const Task *given, int count, void **pointers, Index scratch_lines, int threads) {
    buffers = pointers, lines = scratch_lines;
    if (threads == 1 || count == 1) {
        FOR(i, count) work_on(given + i);
        return;
    }
    for (pthread_t thread; helpers + 1 < LEAST(threads, count); helpers++) pthread_create(&thread, 0, help, 0);
    tasks = given, unfinished = count, unclaimed = count;
    if (sleepers) pthread_cond_broadcast(&call);
    for (int idle = 1; unfinished; idle++) if (!claim(1) && idle % 20000 == 0) sched_yield();
}
