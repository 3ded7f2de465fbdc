/* Kernels of one's own, for the commands in the docs. */
#include <math.h>
#include <stddef.h>

float my_tanh(float x) { return (float)tanh(x); }

void relu(const float *x, float *y, size_t n) {
  for (size_t i = 0; i < n; i++) y[i] = x[i] > 0 ? x[i] : 0; /* It loses NaN. */
}

void relu_backward(const float *x, const float *y, const float *dy, float *dx, size_t n) {
  for (size_t i = 0; i < n; i++) dx[i] = x[i] > 0 ? dy[i] : 0;
}
