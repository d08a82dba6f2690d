#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "distributed/transport.h"
#include "distributed/wire.h"
#include "dlrt/error.h"

namespace dlrt {

/// How many seconds a rank waits for the others, unless `init` is given a timeout.
constexpr double default_timeout = 600;

/// The ranks cannot act together: one is lost, late, or doing something else.
class PeerError : public Error {
 public:
  using Error::Error;
};

/// This process's line to the other ranks: named channels through rank 0, and a watch on who is
/// still there. A thread of its own answers, whatever the training thread is doing.
///
/// A rank that is slow is waited for until `timeout`, even past a notice's deadline, since giving
/// up could only lose the checkpoint. One that does not answer is given up on much sooner.
class ControlPlane {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  using Lock = std::unique_lock<std::mutex>;
  /// Runs on the job's thread, under its lock.
  using Handler = std::function<void(int from, const Fields& fields)>;

  struct Member {
    int rank = 0;
    int size = 1;
    std::string node;                ///< The same on all ranks of one node.
    std::vector<std::string> hosts;  ///< By rank. Other ranks know only rank 0's.
    Seconds timeout{default_timeout};
  };

  ControlPlane(std::shared_ptr<KvStore> kv_store, Member given);
  ~ControlPlane() { leave(); }  // NOLINT(bugprone-exception-escape): its formats cannot fail.

  /// Goes on answering for a moment, in case another rank is a step behind, and then ends. Returns
  /// whether all ranks have left within that moment, each of them `finished`.
  bool leave(bool finished = false);

  const Member member;
  /// Such as "rank 3 (on host-b)". The ranks are ascending.
  std::string describe(const std::vector<int>& ranks) const;

  /// True on one of the ranks that ask with the same key. Asks the store, and may wait for it.
  bool is_first(const std::string& key);

  Lock lock() { return Lock(mutex_); }

  // The rest needs the lock.

  /// The next channel of a kind. Ranks pair theirs by the order of these calls.
  std::string new_channel(const std::string& kind);
  /// For as long as the job lives, starting with what has already come.
  void listen(const std::string& channel, Handler handler);
  void to_hub(const std::string& channel, const std::string& body);
  void to_others(const std::string& channel, const std::string& body);  ///< From rank 0.
  void to_all(const std::string& channel, const std::string& body);

  /// Says whether a channel awaits an answer. While any does, the peers are checked on.
  void expect(const std::string& channel, bool awaits);
  /// The process may end at `deadline`, so a lost peer must be reported before that.
  void hasten(std::chrono::system_clock::time_point deadline);

  /// Why the ranks can no longer act together, if so.
  const std::optional<std::string>& failure() const { return failure_; }

  /// Waits until `ready`, or throws `PeerError`. On rank 0, `missing` says who is awaited.
  void wait(Lock& lock, const std::function<bool()>& ready, const std::string& what,
            const std::function<std::vector<int>()>& missing);
  /// The same with no time limit, for as long as the peers answer.
  void wait(Lock& lock, const std::function<bool()>& ready);

 private:
  struct Peer {
    Clock::time_point heard = Clock::now();
    std::optional<Clock::time_point> asked;  ///< Since when a ping is unanswered.
    bool gone = false;
  };

  void serve();
  void dispatch(const std::string& message);
  void handle_own(int from, const Fields& fields);
  void check_peers();
  void send(int to, const std::string& channel, const std::string& body);
  void fail_job(const std::string& why);

  std::mutex kv_store_mutex_;
  std::shared_ptr<KvStore> kv_store_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> inbox_;
  std::map<std::string, int> channels_;  ///< How many of each kind.
  std::map<std::string, Handler> handlers_;
  std::map<std::string, std::vector<std::string>> early_;

  std::vector<Peer> peers_;  ///< By rank. Other ranks follow only rank 0.
  std::set<std::string> expecting_;
  int waiting_ = 0;
  Clock::time_point peer_waits_until_;
  Clock::time_point checked_;
  std::optional<Seconds> hurried_patience_;
  std::optional<std::string> failure_;
  bool reported_ = false;
  bool left_ = false;
  int leaving_ = 0;           ///< Ranks, as rank 0 counts them.
  bool all_finished_ = true;  ///< Of those; and once released, of all.
  bool released_ = false;
  bool ending_ = false;

  std::unique_ptr<Transport> transport_;
  std::jthread thread_;
};

}  // namespace dlrt
