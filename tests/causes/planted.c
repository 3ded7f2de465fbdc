/* Faulty kernels as they are written in C, on libm and on a fast exp of their own. */
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Range reduction and a polynomial: good to 2 ULP, and rounded unlike libm's. */
static float own_exp(float x) {
    if (x != x) return x;
    if (x > 88.72f) return INFINITY;
    if (x < -104.0f) return 0.0f;
    float n = rintf(x * 1.44269504f);
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
    float p = 1.0f / 5040;
    for (int k = 720, step = 6; step > 0; k /= step--) p = fmaf(p, r, 1.0f / k);
    return ldexpf(fmaf(p, r, 1.0f), (int)n);
}

static float cut_to(float x, int bits) {
    uint32_t u;
    memcpy(&u, &x, 4);
    u &= ~0u << (24 - bits);
    memcpy(&x, &u, 4);
    return x;
}

static float sound_softplus(float x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }
static double logistic(double x) { return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x)); }

float softplus_unguarded(float x) { return log1pf(own_exp(x)); }
float softplus_one_plus(float x) { return x > 20 ? x : logf(1 + own_exp(x)); }
float softplus_base_two(float x) { return x > 20 ? x : 0.69314718f * log2f(1 + exp2f(1.44269504f * x)); }
float softplus_clamped(float x) { return sound_softplus(x > 88.3762626f ? 88.3762626f : x); }
float softplus_early(float x) { return x > 8 ? x : sound_softplus(x); }
float softplus_early_tail(float x) { return x < -5 ? own_exp(x) : sound_softplus(x); }
float sigmoid_ratio(float x) { float e = own_exp(x); return e / (e + 1); }
float sigmoid_by_tanh(float x) { return fmaf(0.5f, tanhf(0.5f * x), 0.5f); }
float sigmoid_cut_bits(float x) { return cut_to(logistic(x), 8); }
float sigmoid_is_hard(float x) { return x < -3 ? 0 : x > 3 ? 1 : fmaf(x, 1.0f / 6, 0.5f); }
float tanh_by_exp(float x) { return 1 - 2 / (own_exp(2 * x) + 1); }
float tanh_sinh_cosh(float x) { return sinhf(x) / coshf(x); }
float tanh_series(float x) { return fabsf(x) < 0.4f ? x * fmaf(x * x, -1.0f / 3, 1) : tanhf(x); }
float tanh_clamped(float x) { return tanhf(x > 5 ? 5 : x < -5 ? -5 : x); }
float elu_minus_one(float x) { return x > 0 ? x : own_exp(x) - 1; }
float elu_other_alpha(float x) { return x > 0 ? x : 0.3f * expm1f(x); }
float selu_short(float x) { return 1.0507f * (x > 0 ? x : 1.6733f * expm1f(x)); }
float relu_fmax(float x) { return fmaxf(x, 0); }
float leaky_tenth(float x) { return x < 0 ? x * 0.1f : x; }
float silu_divided(float x) { return x / (1 + own_exp(-x)); }
float hardswish_sixth(float x) { return x * (x < -3 ? 0 : x > 3 ? 6 : x + 3) * 0.1667f; }
float mish_squared(float x) { float e = own_exp(x), n = e * (e + 2); return x * (n / (n + 2)); }
float gelu_in_double(float x) { return x * 0.5 * (1 + erf(x * M_SQRT1_2)); }
float gelu_is_quick(float x) { return x / (1 + own_exp(-1.702f * x)); }
float gelu_root_two(float x) { return x * 0.5f * erfcf(-x / 1.414f); }
float gelu_is_tanh(float x) { return 0.5f * x * (1 + tanhf(x * fmaf(0.0356774081f, x * x, 0.7978845608f))); }
float gelu_tanh_typo(float x) { return 0.5f * x * (1 + tanhf(0.7978845608f * fmaf(0.04715f * x, x * x, x))); }
float tanh_pade(float x) { return fabsf(x) > 3 ? tanhf(x) : x * (27 + x * x) / (27 + 9 * x * x); }
float exp_by_bits(float x) { return fabsf(x) < 80 ? ldexpf(1 + x / M_LN2 - floor(x / M_LN2), floor(x / M_LN2)) : expf(x); }
double softplus_expf(double x) { return (x > 0 ? x : 0) + log1p(own_exp(-fabs(x))); }
double tanh_of_float(double x) { return tanhf(x); }
