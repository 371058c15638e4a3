#include "emulator/settings.hpp"

const int emulator::compiled_arch = __CUDA_ARCH__ / 10;
