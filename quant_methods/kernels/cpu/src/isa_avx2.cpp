#define QX_AVX2 1
#include "kernels.h"

const qx::Kernels qx::avx2_kernels = KERNELS;
