#pragma once

#include <chrono>
#include <stop_token>
#include <thread>

namespace dlrt {

/// The user has pressed Ctrl-C during a wait. It is no `std::exception`, so that nothing takes it
/// for a failure and tries again.
struct Interrupted {};

/// `pressed` says whether Ctrl-C is waiting to be handled on this thread. Python sets it, since its
/// own handler cannot run until C++ returns. Before any other thread uses dlrt.
void set_interrupt_check(bool (*pressed)());
/// Any wait on the network calls it now and then. Throws `Interrupted`.
void check_interrupt();

/// Has `check_interrupt` throw on this thread too, once `stop` is requested.
void interrupt_this_thread_on(std::stop_token stop);

/// Requests a stop after a time, unless it is destroyed first.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds limit);
  std::stop_token token() const { return source_.get_token(); }
  void expire() { source_.request_stop(); }

 private:
  std::stop_source source_;
  std::jthread timer_;
};

}  // namespace dlrt
