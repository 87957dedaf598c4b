// fp32 kernels for two torch operations that are far from a CPU's peak: the matmul, and the RMS norm.
// kernels.py compiles and calls them. Without them torch computes the same, so the method needs none of this file.

#include <math.h>
#include <omp.h>
#include <string.h>

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif
#define TALL 6      // a tile's sums are TALL x WIDE: 12 vectors, which fit 16 registers beside their operands
#define WIDE (2 * LANES)
#define DEEP 192    // terms that matmul sums at once: as in torch's BLAS on AMD CPUs, so that both round alike
#define BROAD 288   // columns that it packs at once, to stay in the L2 cache
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS(n, size) (((n) + (size) - 1) / (size))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// s = a (M, K) @ b (K, vecs * LANES), for the first TALL rows of a. Each step also fetches `pace` floats of `next`.
static inline __attribute__((always_inline)) void tile(vec s[TALL][2], const float *a, long a_row, long a_column,
                                                       const float *b, long b_row, long M, long K, int vecs,
                                                       const float *next, long pace) {
    vec sum[TALL][2] = {0};
    for (long k = 0; k < K; k++) {  // unrolled, gcc runs out of registers
        __builtin_prefetch(next + k * pace);
        for (int m = 0; m < TALL; m++)
            for (int i = 0; i < vecs; i++)
                sum[m][i] += a[MIN(m, M - 1) * a_row + k * a_column] * ((const vec *)(b + k * b_row))[i];
    }
    for (int m = 0; m < TALL; m++)
        for (int i = 0; i < vecs; i++) s[m][i] = sum[m][i];
}

// c = s or c += s, for as much of the tile as lies in the M rows and N columns of c.
static inline __attribute__((always_inline)) void store(float *c, long c_row, vec s[TALL][2], long M, long N, int add) {
    for (int m = 0; m < TALL && m < M; m++, c += c_row)
        if (N < WIDE) for (long n = 0; n < N; n++) c[n] = (add ? c[n] : 0) + ((float *)s[m])[n];
        else if (add) for (int i = 0; i < 2; i++) ((vec *)c)[i] += s[m][i];
        else for (int i = 0; i < 2; i++) ((vec *)c)[i] = s[m][i];
}

// y (T, N) = x (T, C) @ w (N, C).T for few rows, where reading w takes about as long as multiplying it. A BLAS does
// one and then the other; this fetches the next weights while it multiplies. xt has room for T + 31 rows of x.
void linear(const float *x, const float *w, float *y, float *xt, long T, long N, long C, long threads) {
    long pace = PARTS(TALL, PARTS(T, WIDE));
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (long first = 0; first < C; first += 64)  // xt is (tiles, C, WIDE), padded with zeros
            for (long t = 0; t < T; t += WIDE) {
                float h[WIDE][64] = {0};
                long n = MIN(64, C - first);
                for (long i = 0; i < MIN(WIDE, T - t); i++) memcpy(h[i], x + (t + i) * C + first, n * sizeof(float));
                for (long c = 0; c < n; c++)
                    for (long i = 0; i < WIDE; i++) xt[t * C + (first + c) * WIDE + i] = h[i][c];
            }
#pragma omp for nowait
        for (long n = 0; n < N; n += TALL)
            for (long t = 0; t < T; t += WIDE) {
                vec s[TALL][2];
                const float *next = w + (n + TALL + t / WIDE * pace) * C;
                if (T - t > LANES)
                    tile(s, w + n * C, C, 1, xt + t * C, WIDE, N - n, C, 2, next, pace);
                else
                    tile(s, w + n * C, C, 1, xt + t * C, WIDE, N - n, C, 1, next, pace);
                for (long i = 0; i < MIN(WIDE, T - t); i++)
                    for (int m = 0; m < TALL; m++)
                        if (n + m < N) y[(t + i) * N + n + m] = ((float *)s[m])[i];
            }
    }
}

// On AMD CPUs, torch's BLAS runs at the pace of AVX2 even where there is AVX-512.
int beats_blas(void) {
#ifdef __AVX512F__
    return __builtin_cpu_is("amd") != 0;
#else
    return 0;
#endif
}

// c (M, N) = a (M, K) @ b (K, N), for many rows. One of the two strides of a is 1, and so of b.
void matmul(const float *a, const float *b, float *c, long a_row, long a_column, long b_row, long b_column, long M,
            long N, long K, long threads) {
    long across = MIN(threads, PARTS(N, 96)), blocks = PARTS(PARTS(N, BROAD), across) * across;
    long broad = PARTS(N, blocks * WIDE) * WIDE, band = PARTS(M, threads / across * TALL) * TALL;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic)
    for (long left = 0; left < N; left += broad)
        for (long top = 0; top < M; top += band)
            for (long first = 0; first < K; first += DEEP) {
                float bs[BROAD / WIDE][DEEP][WIDE] __attribute__((aligned(64))), as[DEEP][TALL];
                long depth = MIN(DEEP, K - first), width = MIN(broad, N - left);
                const float *from = b + first * b_row + left * b_column;
                if (width % WIDE) memset(bs[width / WIDE], 0, sizeof *bs);
                if (b_column == 1 && width % WIDE == 0)
                    for (long k = 0; k < depth; k++)
                        for (long n = 0; n < width; n += WIDE) memcpy(bs[n / WIDE][k], from + k * b_row + n, sizeof **bs);
                else
                    for (long n = 0; n < width; n++)
                        for (long k = 0; k < depth; k++) bs[n / WIDE][k][n % WIDE] = from[k * b_row + n * b_column];
                for (long m = top; m < MIN(top + band, M); m += TALL) {
                    const float *rows = a + m * a_row + first * a_column;
                    int packed = a_column != 1 && M - m >= TALL;
                    for (long k = 0; packed && k < depth; k++) {
                        __builtin_prefetch(rows + k * a_column + 24, 0, 2);
                        memcpy(as[k], rows + k * a_column, sizeof *as);
                    }
                    for (long n = 0; n < width; n += WIDE) {
                        vec s[TALL][2];
                        float *out = c + m * N + left + n;
                        for (int i = 0; i < 2 * TALL; i++) __builtin_prefetch(out + i / 2 * N + i % 2 * LANES);
                        const float *panel = *bs[n / WIDE], *next = rows + (TALL + n / WIDE % TALL) * a_row;
                        if (packed) tile(s, *as, 1, TALL, panel, WIDE, TALL, depth, 2, panel, 0);
                        else tile(s, rows, a_row, a_column, panel, WIDE, M - m, depth, 2, next, 1);
                        store(out, N, s, M - m, width - n, first > 0);
                    }
                }
            }
}

static inline float inverse_rms(const float *x, long C, float eps) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long c = 0; c < C; c++) sum += x[c] * x[c];
    return 1 / sqrtf(sum / C + eps);
}

// F.rms_norm: y = x / rms(x) * gain, for x and y (T, C).
void norm(const float *x, const float *gain, float *y, long T, long C, double eps, long threads) {
#pragma omp parallel for num_threads(threads) if (T * C > 65536)
    for (long at = 0; at < T * C; at += C) {
        float r = inverse_rms(x + at, C, eps);
        for (long c = 0; c < C; c++) y[at + c] = x[at + c] * r * gain[c];
    }
}

// Its backward pass: dx is set, and each thread adds to its row of dgain.
void norm_backward(const float *x, const float *gain, const float *dy, float *dx, float *dgain, long T, long C,
                   double eps, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long at = 0; at < T * C; at += C) {
        float r = inverse_rms(x + at, C, eps), along = 0, *sum = dgain + omp_get_thread_num() * C;
#pragma omp simd reduction(+ : along)
        for (long c = 0; c < C; c++) along += dy[at + c] * gain[c] * x[at + c];
        along *= r / C;
#pragma omp simd
        for (long c = 0; c < C; c++) {
            float unit = x[at + c] * r, d = dy[at + c];
            sum[c] += d * unit;
            dx[at + c] = r * (d * gain[c] - unit * along);
        }
    }
}
