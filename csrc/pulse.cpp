#include "pulse.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace ringreduce::pulse {
namespace {

// Its number is never given back, so a signal handler cannot write to somebody else's file.
std::atomic<int> line{-1};
std::thread* beating = nullptr;  // Never destroyed: it goes on while the exit waits for the other ranks.

template <class... Bytes>
void say(Bytes... bytes) {
  int saved = errno;
  const char message[] = {static_cast<char>(bytes)...};
  send(line, message, sizeof message, MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

// The handler reads Python's frames without the GIL, and crashes if they move. So it runs in a process
// of its own that shares our memory, where a crash costs only the stacks.
void dump_stacks(int dump_signal) {
  auto run = [](void* number) {
    sigset_t faults;
    sigemptyset(&faults);
    for (int fault : {SIGSEGV, SIGBUS}) {
      signal(fault, _exit);
      sigaddset(&faults, fault);
    }
    sigprocmask(SIG_UNBLOCK, &faults, nullptr);
    return kill(getpid(), *static_cast<int*>(number));
  };
  std::vector<char> stack(256 << 10);
  // It sends no SIGCHLD, so the program's own wait() never sees it.
  pid_t child = clone(run, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &dump_signal);
  if (child > 0) waitpid(child, nullptr, __WCLONE);
}

void beat(int milliseconds, int dump_signal) {
  sigset_t others;
  sigfillset(&others);
  sigdelset(&others, dump_signal);
  pthread_sigmask(SIG_SETMASK, &others, nullptr);
  for (pollfd orders{line, POLLIN, 0};;) {
    say(kBeat);
    if (poll(&orders, 1, milliseconds) <= 0) continue;
    char order = 0;
    if (read(orders.fd, &order, 1) <= 0) return;
    if (order == kExit) _exit(1);
    if (order == kDump) {
      dump_stacks(dump_signal);
      say(kDumped);
    }
  }
}

void unless_handled(int number, void (*handler)(int)) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

void install_hooks() {
  unless_handled(SIGURG, [](int) { say(kCurious); });
  on_exit([](int status, void*) { say(kStatus, status); }, nullptr);
  // The warden learns of a rank's death when the socket closes, which a forked child must not delay.
  pthread_atfork(nullptr, nullptr, [] {
    if (line >= 0) close(line.exchange(-1));
    beating = nullptr;
  });
}

}  // namespace

void start(int socket, double interval, int dump_signal) {
  static std::once_flag once;
  std::call_once(once, install_hooks);
  unless_handled(dump_signal, SIG_IGN);  // Python puts this back while it finalises.
  if (beating) {
    shutdown(line, SHUT_RDWR);
    beating->join();
    delete beating;
    beating = nullptr;
  }
  int copy = line < 0 ? fcntl(socket, F_DUPFD_CLOEXEC, 3) : dup3(socket, line, O_CLOEXEC);
  if (copy < 0) throw std::system_error(errno, std::generic_category(), "cannot copy the watchdog's socket");
  line = copy;
  beating = new std::thread(beat, static_cast<int>(interval * 1000) + 1, dump_signal);
}

}  // namespace ringreduce::pulse
