#include "checks.h"

int main() {
#define RUN(name)        \
  check_##name();        \
  std::puts("  " #name); \
  std::fflush(stdout);
  RUN(buffers)
  RUN(kernels)
  RUN(shared_group)
  RUN(mpi_waits)
  RUN(pulse)
}
