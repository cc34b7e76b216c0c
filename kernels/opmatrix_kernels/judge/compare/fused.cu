// One pass over a result and its float64 oracle. host.py is the same in NumPy.
// It reads bits and widens them itself, so it needs no bf16 arithmetic and builds for any arch.

typedef unsigned long long u64;

struct bf16 { unsigned short bits; };
struct fp16 { unsigned short bits; };

__device__ inline double widen(double x) { return x; }
__device__ inline double widen(float x) { return x; }
__device__ inline double widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ inline double widen(fp16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ inline double power_of_two(int biased) { return __hiloint2double(biased << 20, 0); }

// The biased exponent of one ULP at a value whose biased exponent is given.
__device__ inline int ulp_exponent(int exponent, int bits, int lowest) {
    return max(max(exponent, lowest) - (bits - 1), 1);
}

struct Totals {
    float excess = 0, ulps = 0;
    double error = 0;
    unsigned index = 0, inexact = 0, rounded = 0, away = 0, toward = 0;
};

template <typename T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Pack { T item[WIDTH]; };

__device__ inline void add(Totals& totals, unsigned index, double got, double expected) {
    const double inf = __longlong_as_double(0x7ff0000000000000LL);
    const int exponent = (__double2hiint(expected) >> 20) & 0x7ff;
    float excess;
    if (exponent == 0x7ff || got != got) {
        if (got == expected || (got != got && expected != expected)) return;
        totals.inexact++;
        excess = (float)inf;
    } else {
        const int own = ulp_exponent(exponent, STORED_BITS, STORED_LOWEST);
        // Adding this drops the bits below one ULP, and takes less time than `rint`.
        const double shift = __hiloint2double(min(own + 52, 2040) << 20 | 1 << 19, 0);
        double nearest = STORED_BITS == 53 ? expected : (expected + shift) - shift;
        if (fabs(nearest) > STORED_LARGEST) nearest = copysign(inf, expected);
        const bool differs = got != nearest;
        const bool lost_sign = __double_as_longlong(expected) == (long long)(1ULL << 63)
                               && __double_as_longlong(got) == 0;
        totals.inexact += differs || lost_sign;
        double error = fabs(got - expected);
        if (error == inf) error = differs ? STORED_LARGEST - (got > 0 ? expected : -expected) : 0;
        const int ulp = ulp_exponent(exponent, JUDGED_BITS, JUDGED_LOWEST);
        const float ulps = (float)(error * power_of_two(2046 - ulp));
        if (nearest != expected) {
            totals.rounded++;
            totals.away += ulps <= NEAR && fabs(got) > fabs(nearest);
            totals.toward += ulps <= NEAR && fabs(got) < fabs(nearest);
        }
        excess = fminf(2 * ulps, CEILING);
        totals.ulps = fmaxf(totals.ulps, fminf(ulps, CEILING));
        if (error > totals.error) totals.error = error;
    }
    if (excess > totals.excess) {
        totals.excess = excess;
        totals.index = index;
    }
}

struct Max { __device__ u64 operator()(u64 a, u64 b) const { return a > b ? a : b; } };
struct Sum { __device__ u64 operator()(u64 a, u64 b) const { return a + b; } };

template <typename Combine> __device__ inline u64 across_warp(u64 value) {
    for (int lanes = 16; lanes; lanes /= 2) value = Combine()(value, __shfl_down_sync(~0u, value, lanes));
    return value;
}

#ifdef FORMULA
// atan2. Four pairs in five are so unlike in size that a double holds only the series' first term.
__device__ inline double angle(double a, double b) {
    const double pi = 3.141592653589793;
    if (fabs(b) * 1e17 < fabs(a)) return copysign(pi / 2, a);
    if (fabs(a) * 1e17 < -b) return copysign(pi, a);
    if (fabs(b) * 2e8 < fabs(a)) return copysign(pi / 2, a) - b / a;
    if (fabs(a) * 2e8 < fabs(b)) return b > 0 ? a / b : copysign(pi, a) + a / b;
    return atan2(a, b);
}

// Every pair of two vectors. In place of the oracle's values it gets the COLUMNS values of b, and
// then those of a, one for each row.
__device__ inline Pack<double, 4> oracle(const double* operands, long long pack) {
    const double a = operands[COLUMNS + pack / (COLUMNS / 4)];
    Pack<double, 4> values = ((const Pack<double, 4>*)operands)[pack % (COLUMNS / 4)];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const double b = values.item[i];
        values.item[i] = FORMULA;
    }
    return values;
}
#else
__device__ inline Pack<double, 4> oracle(const double* expected, long long pack) {
    return ((const Pack<double, 4>*)expected)[pack];
}
#endif

// `out` starts as 7 zeros. Pointers are aligned to a pack, and n is below 2^32.
extern "C" __global__ void __launch_bounds__(256)
compare(const STORED* got, const double* expected, u64* out, long long n) {
    Totals totals;
    const long long threads = (long long)gridDim.x * blockDim.x;
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (long long pack = thread; pack < n / 4; pack += threads) {
        const Pack<STORED, 4> g = ((const Pack<STORED, 4>*)got)[pack];
        const Pack<double, 4> e = oracle(expected, pack);
#pragma unroll
        for (int i = 0; i < 4; i++) add(totals, pack * 4 + i, widen(g.item[i]), e.item[i]);
    }
    const long long last = n / 4 * 4 + thread;
    if (last < n) add(totals, last, widen(got[last]), expected[last]);

    // Non-negative floats order as their bits do. The index is inverted so that the first one wins a tie.
    u64 values[7] = {(u64)__float_as_uint(totals.excess) << 32 | ~totals.index,
                     __float_as_uint(totals.ulps), __float_as_uint(fminf(totals.error, CEILING)),
                     totals.inexact, totals.rounded, totals.away, totals.toward};
    __shared__ u64 block[7];
    if (threadIdx.x < 7) block[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 7; i++) {
        const u64 value = i < 3 ? across_warp<Max>(values[i]) : across_warp<Sum>(values[i]);
        if (threadIdx.x % 32 == 0) i < 3 ? atomicMax(block + i, value) : atomicAdd(block + i, value);
    }
    __syncthreads();
    const int i = threadIdx.x;
    if (i < 7) i < 3 ? atomicMax(out + i, block[i]) : atomicAdd(out + i, block[i]);
}
