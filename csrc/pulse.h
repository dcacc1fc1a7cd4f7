// A rank's sign of life to its host's warden (ringreduce/watchdog/). It needs neither the GIL nor MPI.
#pragma once

namespace ringreduce::pulse {

// One byte each; ringreduce/watchdog/plan.py has the same table. Other bytes are a dump's text.
constexpr char kBeat = 1;
constexpr char kCurious = 2;  // SIGURG has arrived.
constexpr char kDumped = 3;
constexpr char kStatus = 4;  // The exit status follows.
constexpr char kDump = 'd';  // The warden's orders.
constexpr char kExit = 'x';

// Beats on a copy of `socket` until the other end closes, and stops beating on any earlier one.
// For a dump, the thread raises `dump_signal` on itself, so that none of the program's calls is interrupted.
void start(int socket, double interval, int dump_signal);

}  // namespace ringreduce::pulse
