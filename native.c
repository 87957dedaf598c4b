// fp32 kernels for where torch is far from a CPU's peak: decoding, the backward pass, and products on some CPUs.
// native.py compiles and calls them. Without them torch computes the same, so the method needs none of this file.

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
#define QUERIES 32  // that attention takes at once
#define EACH(i) _Pragma("omp simd") for (int i = 0; i < QUERIES; i++)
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

// exp(x) for x <= 0, to fp32's precision and in a form that vectorises: 2^n exp(r), with Taylor's series for |r| < 0.35.
static inline float exp_negative(float x) {
    int n = (x > -80 ? x : -80) * 1.442695f - 0.5f;
    float r = x - n * 0.693359375f + n * 2.1219444e-4f, e = 1;  // ln 2 in two parts, so that no digit is lost
    for (int i = 7; i > 0; i--) e = 1 + e * r * (1.0f / i);
    union { int bits; float value; } power = {(n + 127) << 23};
    return x < -80 ? 0 : e * power.value;
}

static inline float sigmoid(float x) {
    float e = exp_negative(-fabsf(x));
    return (x < 0 ? e : 1) / (1 + e);
}

static inline float inverse_rms(const float *x, long C, float eps) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long c = 0; c < C; c++) sum += x[c] * x[c];
    return 1 / sqrtf(sum / C + eps);
}

// y (T, N) = h (T, C) @ w (N, C).T for few rows, where reading w takes about as long as multiplying it. A BLAS does
// one and then the other; this fetches the next weights while it multiplies. h is x, or its RMS norm if there is a
// gain, or SwiGLU of x (T, 2C) if `gated`. xt has room for T + 31 rows of h.
void linear(const float *x, const float *gain, const float *w, float *y, float *xt, long T, long N, long C, long gated,
            double eps, long threads) {
    long pace = PARTS(TALL, PARTS(T, WIDE));
    float scale[T];
    for (long t = 0; gain && t < T; t++) scale[t] = inverse_rms(x + t * C, C, eps);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (long first = 0; first < C; first += 64)  // xt is (tiles, C, WIDE), padded with zeros
            for (long t = 0; t < T; t += WIDE) {
                float h[WIDE][64] = {0};
                long n = MIN(64, C - first);
                for (long i = 0; i < MIN(WIDE, T - t); i++) {
                    const float *in = x + (t + i) * (C << gated) + first;
                    if (gated) for (long c = 0; c < n; c++) h[i][c] = in[c] * sigmoid(in[c]) * in[C + c];
                    else if (gain) for (long c = 0; c < n; c++) h[i][c] = in[c] * scale[t + i] * gain[first + c];
                    else memcpy(h[i], in, n * sizeof(float));
                }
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

// c (M, N) = a (M, K) @ b (K, N), or c += that, for many rows. One of the two strides of a is 1, and so of b.
void matmul(const float *a, const float *b, float *c, long a_row, long a_column, long b_row, long b_column, long M,
            long N, long K, long add, long threads) {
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
                        store(out, N, s, M - m, width - n, add || first);
                    }
                }
            }
}

// For h = x / rms(x) * gain, all (T, C): dh becomes h, dx is set, and each thread adds to its row of dgain.
void norm_backward(const float *x, const float *gain, float *dh, float *dx, float *dgain, long T, long C, double eps,
                   long threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long at = 0; at < T * C; at += C) {
        float r = inverse_rms(x + at, C, eps), along = 0, *sum = dgain + omp_get_thread_num() * C;
#pragma omp simd reduction(+ : along)
        for (long c = 0; c < C; c++) along += dh[at + c] * gain[c] * x[at + c];
        along *= r / C;
#pragma omp simd
        for (long c = 0; c < C; c++) {
            float unit = x[at + c] * r, d = dh[at + c];
            sum[c] += d * unit, dx[at + c] = r * (d * gain[c] - unit * along), dh[at + c] = unit * gain[c];
        }
    }
}

// For h (T, C) = silu(gate) * up, with gate and up side by side in x (T, 2C): dh becomes h, and dx is set.
void swiglu_backward(const float *x, float *dh, float *dx, long T, long C, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long at = 0; at < T * C; at += C)
#pragma omp simd
        for (long c = 0; c < C; c++) {
            float gate = x[2 * at + c], up = x[2 * at + C + c], s = sigmoid(gate), silu = gate * s, d = dh[at + c];
            dx[2 * at + c] = d * up * (s + silu * (1 - s)), dx[2 * at + C + c] = d * silu, dh[at + c] = silu * up;
        }
}

// Rope on the first R of each head's D values: x is (T, H, D) with `row` between tokens, cos and sin are (T, R).
// Without fused multiply-adds, it rounds exactly as torch does.
__attribute__((optimize("fp-contract=off"))) void rotate(const float *x, const float *cos, const float *sin, float *y,
                                                         long T, long H, long D, long R, long row, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long t = 0; t < T; t++)
        for (long h = 0; h < H; h++) {
            const float *in = x + t * row + h * D, *c = cos + t * R, *s = sin + t * R;
            float *out = y + (t * H + h) * D;
#pragma omp simd
            for (long a = 0; a < R / 2; a++) {
                long b = a + R / 2;
                out[a] = in[a] * c[a] + in[b] * s[a], out[b] = in[b] * c[b] + in[a] * s[b];
            }
            for (long d = R; d < D; d++) out[d] = in[d];
        }
}

// Each row of x (T, V) becomes softmax(x / temperature). It also gives the row's logsumexp and entropy.
void softmax_rows(float *x, float *log_z, float *entropy, long T, long V, double temperature, long threads) {
    float cold = 1 / temperature;
#pragma omp parallel for num_threads(threads)
    for (long t = 0; t < T; t++) {
        float *row = x + t * V, top = -INFINITY;
        double total = 0, moment = 0;  // one fp32 sum over the whole row would drop its many tiny terms
#pragma omp simd reduction(max : top)
        for (long v = 0; v < V; v++) top = row[v] > top ? row[v] : top;
        for (long first = 0; first < V; first += 512) {
            float sum = 0, weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
            for (long v = first; v < MIN(first + 512, V); v++) {
                float z = (row[v] - top) * cold, e = exp_negative(z);
                row[v] = e, sum += e, weighted += e * z;
            }
            total += sum, moment += weighted;
        }
        for (long v = 0; v < V; v++) row[v] *= (float)(1 / total);
        log_z[t] = top / (float)temperature + log(total), entropy[t] = log(total) - moment / total;
    }
}

// c (M, N) = a (M, K) @ b (K, N), or c += that. N is a multiple of WIDE.
static void product(float *c, long c_row, const float *a, long a_row, long a_column, const float *b, long M, long N,
                    long K, int add) {
    for (long m = 0; m < M; m += TALL)
        for (long n = 0; n < N; n += WIDE) {
            vec s[TALL][2];
            tile(s, a + m * a_row, a_row, a_column, b + n, N, M - m, K, 2, b, 0);
            store(c + m * c_row + n, c_row, s, M - m, WIDE, add);
        }
}

// Each column i of p (n, QUERIES) becomes the softmax of its first seen[i] scores, with zeros below them.
static void softmax(float (*restrict p)[QUERIES], const int *restrict seen, int n, float scale) {
    float top[QUERIES], total[QUERIES] = {0};
    EACH(i) top[i] = -INFINITY;
    for (int j = 0; j < n; j++) EACH(i) {
        p[j][i] = j < seen[i] ? p[j][i] * scale : -INFINITY;
        top[i] = p[j][i] > top[i] ? p[j][i] : top[i];
    }
    for (int j = 0; j < n; j++) EACH(i) total[i] += p[j][i] = exp_negative(p[j][i] - top[i]);
    EACH(i) total[i] = 1 / total[i];
    for (int j = 0; j < n; j++) EACH(i) p[j][i] *= total[i];
}

// The gradients of y = softmax(q . k / sqrt(width)) @ v, causal within each run. Run r has the queries from starts[r]
// in q (., H, D), and they end the sequence whose keys stand from firsts[r] in k (., K, D). dk and dv are added to.
// D is the width padded to a multiple of 32. The scratch is (threads, 2, longest sequence, QUERIES).
void attention_backward(const float *q, const float *k, const float *v, const float *dy, float *dq, float *dk,
                        float *dv, float *scratch, const long *starts, const long *firsts, long runs, long H, long K,
                        long D, long width, long longest, long threads) {
    long G = H / K, KD = K * D;
    float scale = 1 / sqrtf(width);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < runs * K; task++) {
        long r = task / K, head = task % K, rows = (starts[r + 1] - starts[r]) * G, first = firsts[r] * KD + head * D;
        float (*p)[QUERIES] = (void *)(scratch + omp_get_thread_num() * 2 * longest * QUERIES);
        float (*ds)[QUERIES] = p + longest;
        for (long row = 0; row < rows; row += QUERIES) {  // the queries of all heads that share this key head
            float qs[QUERIES][D], dys[QUERIES][D], qt[D][QUERIES], dyt[D][QUERIES], mean[QUERIES] = {0};
            long at[QUERIES], used = MIN(QUERIES, rows - row);
            int seen[QUERIES];
            for (long i = 0; i < QUERIES; i++) {
                long query = MIN(row + i, rows - 1), token = starts[r] + query / G;  // spare lanes repeat the last
                at[i] = (token * H + head * G + query % G) * D;
                seen[i] = firsts[r + 1] - firsts[r] - (starts[r + 1] - 1 - token);
                for (long d = 0; d < D; d++) qs[i][d] = q[at[i] + d], dys[i][d] = dy[at[i] + d];
            }
            for (long d = 0; d < D; d++) EACH(i) qt[d][i] = qs[i][d], dyt[d][i] = dys[i][d];
            long n = seen[QUERIES - 1];
            product(*p, QUERIES, k + first, KD, 1, *qt, n, QUERIES, D, 0);
            softmax(p, seen, n, scale);
            product(*ds, QUERIES, v + first, KD, 1, *dyt, n, QUERIES, D, 0);  // dp, and ds = p (dp - sum of p dp)
            for (long j = 0; j < n; j++) EACH(i) mean[i] += p[j][i] * ds[j][i];
            for (long j = 0; j < n; j++) EACH(i) ds[j][i] = p[j][i] * (ds[j][i] - mean[i]) * scale;
            product(dk + first, KD, *ds, QUERIES, 1, *qs, n, D, used, 1);
            product(dv + first, KD, *p, QUERIES, 1, *dys, n, D, used, 1);
            product(*qt, QUERIES, k + first, 1, KD, *ds, D, QUERIES, n, 0);
            for (long i = 0; i < used; i++)
                for (long d = 0; d < D; d++) dq[at[i] + d] = qt[d][i];
        }
    }
}

static inline float dot(const float *a, const float *b, long D) {
    vec s = {0};
    for (long d = 0; d < D; d += WIDE)
        for (int i = 0; i < 2; i++) s += ((const vec *)(a + d))[i] * ((const vec *)(b + d))[i];
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    four sum = *(four *)&s;
    for (int i = 1; i < LANES / 4; i++) sum += ((four *)&s)[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// A decode step. Slot s of the cache (2, slots, K, L, D) gets the key and value of token of[s] at place at[s]. Then
// y (T, H, D) = softmax(q . k / sqrt(D)) @ v, up to that place. D is a multiple of 32; the scratch is (threads, H, L).
void decode_attention(const float *q, const float *new_k, const float *new_v, float *k, const long *of, const long *at,
                      float *y, float *scratch, long q_row, long k_row, long v_row, long T, long H, long K, long L,
                      long D, long busy, long slots, long threads) {
    long G = H / K;
    float scale = 1 / sqrtf(D), *v = k + slots * K * L * D;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (long task = 0; task < T * K; task++) {
        long t = task / K, head = task % K, n = 0, first = 0;
        for (long s = 0; s < busy; s++)
            if (of[s] == t) {  // slots that share a token hold the same text, so any of them can be read
                n = at[s] + 1, first = (s * K + head) * L * D;
                memcpy(k + first + at[s] * D, new_k + t * k_row + head * D, D * sizeof(float));
                memcpy(v + first + at[s] * D, new_v + t * v_row + head * D, D * sizeof(float));
            }
        const float *queries = q + t * q_row + head * G * D;
        float *p = scratch + omp_get_thread_num() * G * L;
        for (long j = 0; j < n; j++) {
            for (long d = first + j * D; d < first + (j + 1) * D; d += 16)
                __builtin_prefetch(k + d + 8 * D), __builtin_prefetch(v + d, 0, 2);
            for (long g = 0; g < G; g++) p[g * L + j] = scale * dot(queries + g * D, k + first + j * D, D);
        }
        for (float *row = p; row < p + G * L; row += L) {
            float top = -INFINITY, total = 0;
#pragma omp simd reduction(max : top)
            for (long j = 0; j < n; j++) top = row[j] > top ? row[j] : top;
#pragma omp simd reduction(+ : total)
            for (long j = 0; j < n; j++) total += row[j] = exp_negative(row[j] - top);
            for (long j = 0; j < n; j++) row[j] /= total;
        }
        product(y + task * G * D, D, p, L, 1, v + first, G, D, n, 0);
    }
}
