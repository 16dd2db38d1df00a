#define QX_AVX512 1
#include "kernels.h"

const qx::Kernels qx::avx512_kernels = KERNELS;
