// The few MPI calls that cannot be made from Python, looked up in the library that mpi4py loaded.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ringreduce {

class MpiLibrary {
 public:
  // `module` is the path of mpi4py's extension. The sizes differ from one MPI to the next.
  MpiLibrary(const std::string& module, size_t request_size, size_t status_size);

  // Polls with back-off, since MPI's own waits spin. Takes the addresses of active requests and
  // returns the indices of those that completed, or none if time ran out. `waited` carries the
  // back-off over from earlier calls for the same requests.
  std::vector<int> wait_some(const std::vector<uintptr_t>& requests, double timeout, double waited) const;

  // MPI_Finalize waits for every rank, so a rank that fails must skip it: its exit then ends the job.
  // Python's own exit handlers never learn the status.
  void finalize_at_successful_exit() const;

 private:
  int (*test_some_)(int, void*, int*, int*, void*);
  int (*finalized_)(int*);
  int (*finalize_)();
  size_t request_size_, status_size_;
};

}  // namespace ringreduce
