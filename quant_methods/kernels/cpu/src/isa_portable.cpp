#include "kernels.h"

const qx::Kernels qx::portable_kernels = {multiply, decode, lookup, attention};
