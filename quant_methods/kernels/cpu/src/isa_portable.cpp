#include "kernels.h"

const qx::Kernels qx::portable_kernels = KERNELS;
