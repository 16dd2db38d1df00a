#define QX_NEON 1
#include "kernels.h"

const qx::Kernels qx::neon_kernels = KERNELS;
