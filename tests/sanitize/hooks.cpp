// The pulse against a warden's end of its socket, and MPI's waits against three stand-in functions.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>
#include <utility>

#include "checks.h"
#include "mpi_library.h"
#include "pulse.h"
#include "wait.h"

using namespace ringreduce;

namespace {

constexpr size_t kStatusBytes = 24;
std::atomic<long> ready{0};  // A request is a number, and completes when this is equal to it.
std::atomic<int> dumps{0};

int start_pulse() {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pulse::start(ends[0], 1e-3, SIGUSR1);
  close(ends[0]);
  return ends[1];
}

// False if the socket closes first.
bool hears(int warden, char wanted) {
  for (char byte; read(warden, &byte, 1) == 1;) {
    if (byte == wanted) return true;
  }
  return false;
}

}  // namespace

extern "C" int MPI_Testsome(int count, void* requests, int* done, int* indices, void* statuses) {
  *done = 0;
  for (int i = 0; i < count; ++i) {
    long& request = static_cast<long*>(requests)[i];
    if (request != ready) continue;
    request = -1;
    std::memset(static_cast<char*>(statuses) + *done * kStatusBytes, 0, kStatusBytes);
    indices[(*done)++] = i;
  }
  return 0;
}
extern "C" int MPI_Finalized(int* finalized) { return *finalized = 0; }
extern "C" int MPI_Finalize() { return 0; }

void check_mpi_waits() {
  MpiLibrary mpi("", sizeof(long), kStatusBytes);
  long handles[] = {1, 2, 2};
  std::vector<uintptr_t> requests;
  for (long& handle : handles) requests.push_back(reinterpret_cast<uintptr_t>(&handle));
  CHECK(mpi.wait_some(requests, 2e-3, 0).empty());
  std::thread peer([] {
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
    ready = 2;
  });
  CHECK((mpi.wait_some(requests, kForever, 0) == std::vector<int>{1, 2}));
  CHECK(handles[0] == 1 && handles[1] == -1 && handles[2] == -1);
  peer.join();
  mpi.finalize_at_successful_exit();
}

void check_pulse() {
  std::signal(SIGUSR1, [](int) { ++dumps; });
  int warden = start_pulse();
  for (int round = 1; round <= 20; ++round) {
    CHECK(hears(warden, pulse::kBeat));
    raise(SIGURG);
    CHECK(hears(warden, pulse::kCurious));
    CHECK(write(warden, &pulse::kDump, 1) == 1 && hears(warden, pulse::kDumped));

    int earlier = std::exchange(warden, start_pulse());
    CHECK(!hears(earlier, pulse::kStatus));
    close(earlier);
  }
  CHECK(dumps == 20);

  pid_t child = fork();
  if (child == 0) {
    int own = start_pulse();
    CHECK(write(own, &pulse::kExit, 1) == 1);
    for (;;) pause();
  }
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 1);
  CHECK(hears(warden, pulse::kBeat));
}
