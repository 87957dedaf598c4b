// The matrix product of a decode step on the CPU, in fp32. matmul.py compiles and calls it.
//
// With few rows, reading the weights takes about as long as multiplying them. A BLAS does one and then the other.
// This reads each weight once, where it lies, and fetches the next ones while it multiplies.

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif
#define ROWS (2 * LANES)  // of x in a tile
#define OUTS 6            // rows of w in a tile: 6 x 2 vectors of sums fit 16 registers beside their operands
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// sums[n][t] = w[n] . x[t], for `vecs` vectors of rows t. Each step also fetches `pace` floats of `next`.
static inline __attribute__((always_inline)) void tile(const vec *xt, int vecs, const float *w[OUTS], long C,
                                                       const float *next, long pace, float sums[OUTS][ROWS]) {
    vec s[OUTS][2] = {0};
    for (long c = 0; c < C; c++) {  // unrolled, gcc runs out of registers
        __builtin_prefetch(next + c * pace);
        for (int n = 0; n < OUTS; n++)
            for (int i = 0; i < vecs; i++) s[n][i] += w[n][c] * xt[2 * c + i];
    }
    for (int n = 0; n < OUTS; n++)
        for (int i = 0; i < vecs; i++) ((vec *)sums[n])[i] = s[n][i];
}

// y (T, N) = x (T, C) @ w (N, C).T. The scratch xt has room for T + 31 rows of x.
void linear(const float *x, const float *w, float *y, float *xt, long T, long N, long C, long threads) {
    long tiles = (T + ROWS - 1) / ROWS, pace = (OUTS + tiles - 1) / tiles;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long c = 0; c < C; c++)  // xt is (tiles, C, ROWS), padded with zeros
            for (long t = 0; t < tiles * ROWS; t++)
                xt[(t / ROWS * C + c) * ROWS + t % ROWS] = t < T ? x[t * C + c] : 0;
#pragma omp for nowait
        for (long first = 0; first < N; first += OUTS) {
            const float *rows[OUTS];
            for (int n = 0; n < OUTS; n++) rows[n] = w + MIN(first + n, N - 1) * C;
            for (long t = 0; t < T; t += ROWS) {
                float sums[OUTS][ROWS];
                const float *next = w + (first + OUTS + t / ROWS * pace) * C;
                if (T - t > LANES)
                    tile((const vec *)(xt + t * C), 2, rows, C, next, pace, sums);
                else
                    tile((const vec *)(xt + t * C), 1, rows, C, next, pace, sums);
                for (long i = 0; i < MIN(ROWS, T - t); i++)
                    for (long n = 0; n < MIN(OUTS, N - first); n++) y[(t + i) * N + first + n] = sums[n][i];
            }
        }
    }
}
