#include "mpi_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "wait.h"

namespace ringreduce {
namespace {

// Sleeping for a fraction of the time already waited bounds the added delay by that fraction.
constexpr double kSleepFraction = 1.0 / 8;
constexpr double kLongestSleep = 5e-3;  // Keeps a rank that waits for a late peer under 1% of a core.

template <class Function>
void look_up(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string("mpi4py's MPI library has no ") + name);
}

}  // namespace

MpiLibrary::MpiLibrary(const std::string& module, size_t request_size, size_t status_size)
    : request_size_(request_size), status_size_(status_size) {
  void* library = dlopen(module.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(module + " is not loaded");
  look_up(library, "MPI_Testsome", test_some_);
  look_up(library, "MPI_Finalized", finalized_);
  look_up(library, "MPI_Finalize", finalize_);
}

std::vector<int> MpiLibrary::wait_some(const std::vector<uintptr_t>& requests, double timeout,
                                       double waited) const {
  std::vector<char> handles(requests.size() * request_size_), statuses(requests.size() * status_size_);
  auto original = [&](size_t i) { return reinterpret_cast<char*>(requests[i]); };
  for (size_t i = 0; i < requests.size(); ++i) {
    std::memcpy(&handles[i * request_size_], original(i), request_size_);
  }
  std::vector<int> indices(requests.size());
  for (Wait wait;;) {
    int count = 0;
    if (int error = test_some_(indices.size(), handles.data(), &count, indices.data(), statuses.data())) {
      throw std::runtime_error("an MPI transfer failed with error code " + std::to_string(error));
    }
    if (count < 0) throw std::invalid_argument("no request is active");
    if (count > 0) {
      indices.resize(count);
      for (int i : indices) std::memcpy(original(i), &handles[i * request_size_], request_size_);
      return indices;
    }
    if (waited == 0 && wait.spin()) continue;
    double elapsed = wait.elapsed();
    if (elapsed >= timeout) return {};
    double nap = std::min({(waited + elapsed) * kSleepFraction, kLongestSleep, timeout - elapsed});
    std::this_thread::sleep_for(std::chrono::duration<double>(nap));
    if (timeout == kForever) wait.after_sleep();
  }
}

void MpiLibrary::finalize_at_successful_exit() const {
  struct Owner {
    MpiLibrary mpi;
    pid_t pid;  // A forked child shares the handler, but not the rank.
  };
  static Owner owner{*this, getpid()};
  on_exit(
      [](int status, void*) {
        if (status != 0 || getpid() != owner.pid) return;
        int finalized = 0;
        owner.mpi.finalized_(&finalized);
        if (!finalized) owner.mpi.finalize_();
      },
      nullptr);
}

}  // namespace ringreduce
