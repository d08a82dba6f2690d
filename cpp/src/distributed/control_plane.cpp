#include "distributed/control_plane.h"

#include <algorithm>
#include <cstdio>

#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr const char* own_channel = "job";
constexpr ControlPlane::Seconds check_interval{0.05};
constexpr ControlPlane::Seconds usual_patience{60};
constexpr ControlPlane::Seconds farewell{2};
/// Firewalls forget a connection that is idle for some minutes, and tell neither end.
constexpr ControlPlane::Seconds keep_alive{120};

}  // namespace

ControlPlane::ControlPlane(std::shared_ptr<KvStore> kv_store, Member given)
    : member(std::move(given)),
      kv_store_(std::move(kv_store)),
      peers_(member.rank == 0 ? member.size : 1) {
  const auto deliver = [this](std::string message) {
    const Lock held = lock();
    inbox_.push_back(std::move(message));
    changed_.notify_all();
  };
  const auto broken = [this](const std::string& why) {
    const Lock held = lock();
    fail_job(
        fmt::format("lost the connection to the job's store, so {} or its launcher has probably "
                    "exited ({:.200})",
                    member.rank == 0 ? "the store's host" : describe({0}), why));
  };
  const Lock held = lock();
  handlers_[own_channel] = [this](int from, const Fields& fields) { handle_own(from, fields); };
  transport_ = std::make_unique<Transport>(*kv_store_, member.rank, member.size,
                                           Transport::Listener{deliver, broken});
  thread_ = start_thread("dlrt-job", [this] { serve(); });
}

bool ControlPlane::leave(bool finished) {
  Lock held = lock();
  if (std::exchange(left_, true)) return false;
  reported_ = true;  // Nothing is awaited any more.
  to_hub(own_channel, packed("leaving", finished));
  changed_.wait_for(held, farewell, [&] { return released_ || failure_ || peers_[0].gone; });
  send(member.rank == 0 ? Transport::everyone_else : 0, own_channel, packed("gone"));
  // The store may live in this process, and must outlast the others' last requests.
  if (member.rank == 0 && released_) {
    changed_.wait_for(held, farewell, [&] {
      return failure_ || std::all_of(peers_.begin() + 1, peers_.end(), std::mem_fn(&Peer::gone));
    });
  }
  ending_ = true;
  fail_job(
      "this object can no longer be used, because the process group that it was created in has "
      "been destroyed");
  changed_.notify_all();
  held.unlock();
  thread_.join();
  transport_.reset();
  return released_ && all_finished_;
}

bool ControlPlane::is_first(const std::string& key) {
  const std::scoped_lock held(kv_store_mutex_);
  return kv_store_->add("first/" + key, 1) == 1;
}

std::string ControlPlane::new_channel(const std::string& kind) {
  return fmt::format("{}-{}", kind, ++channels_[kind]);
}

void ControlPlane::listen(const std::string& channel, Handler handler) {
  handlers_[channel] = std::move(handler);
  if (const auto early = early_.extract(channel)) {
    for (const std::string& message : early.mapped()) dispatch(message);
  }
}

void ControlPlane::send(int to, const std::string& channel, const std::string& body) {
  if (ending_) return;
  std::string message = packed(member.rank, channel, body);
  if (to == member.rank) {
    inbox_.push_back(std::move(message));
    changed_.notify_all();
  } else {
    transport_->send(to, std::move(message));
  }
}

void ControlPlane::to_hub(const std::string& channel, const std::string& body) {
  send(0, channel, body);
}

void ControlPlane::to_others(const std::string& channel, const std::string& body) {
  send(Transport::everyone_else, channel, body);
}

void ControlPlane::to_all(const std::string& channel, const std::string& body) {
  to_others(channel, body);
  to_hub(channel, body);
}

void ControlPlane::expect(const std::string& channel, bool awaits) {
  if (awaits) {
    expecting_.insert(channel);
  } else {
    expecting_.erase(channel);
  }
}

void ControlPlane::hasten(std::chrono::system_clock::time_point deadline) {
  const Seconds left = deadline - std::chrono::system_clock::now();
  hurried_patience_ = std::clamp(left / 3, Seconds(2), hurried_patience_.value_or(Seconds(20)));
}

void ControlPlane::wait(Lock& lock, const std::function<bool()>& ready, const std::string& what,
                        const std::function<std::vector<int>()>& missing) {
  // Only rank 0 knows who is late, so the others leave it time to say.
  const Seconds limit = member.timeout + (member.rank == 0 ? Seconds(0) : farewell);
  ++waiting_;
  const bool in_time = changed_.wait_for(lock, limit, [&] { return ready() || failure_; });
  --waiting_;
  if (ready()) return;
  if (!in_time) {
    fail_job(fmt::format(
        "waited {:g} s for {} to reach {}. Every rank must make the same calls; for an object that "
        "only one rank uses, pass distributed=False. If the ranks are just slow, give dlrt.init() "
        "a longer timeout",
        member.timeout.count(), describe(member.rank == 0 ? missing() : std::vector{0}), what));
  }
  fail<PeerError>("{}", failure_.value_or(""));
}

void ControlPlane::wait(Lock& lock, const std::function<bool()>& ready) {
  ++waiting_;
  changed_.wait(lock, [&] { return ready() || failure_; });
  --waiting_;
  if (!ready()) fail<PeerError>("{}", failure_.value_or(""));
}

void ControlPlane::serve() {
  Lock held = lock();
  while (!ending_) {
    changed_.wait_for(held, check_interval, [&] { return ending_ || !inbox_.empty(); });
    try {
      while (!inbox_.empty()) {
        const std::string message = std::move(inbox_.front());
        inbox_.pop_front();
        dispatch(message);
        changed_.notify_all();
      }
    } catch (const std::exception& error) {
      fail_job(error.what());
    }
    if (Clock::now() - checked_ >= check_interval) check_peers();
  }
}

void ControlPlane::dispatch(const std::string& message) {
  const Fields fields = unpack(message);
  const int from = std::stoi(fields.at(0));
  peers_.at(from).heard = Clock::now();
  peers_.at(from).asked.reset();
  if (const auto handler = handlers_.find(fields.at(1)); handler != handlers_.end()) {
    handler->second(from, unpack(fields.at(2)));
  } else {
    early_[fields[1]].push_back(message);
  }
}

void ControlPlane::handle_own(int from, const Fields& fields) {
  const std::string& word = fields.at(0);
  if (word == "ping") {
    send(from, own_channel, packed("pong"));
    // That rank may be waiting for a third, which only rank 0 can check on.
    if (member.rank == 0) peer_waits_until_ = Clock::now() + std::chrono::seconds(30);
  } else if (word == "hello") {
    send(from, own_channel, packed("pong"));
  } else if (word == "leaving") {
    all_finished_ = all_finished_ && fields.at(1) == "true";
    if (++leaving_ == member.size) to_all(own_channel, packed("released", all_finished_));
  } else if (word == "released") {
    released_ = true;
    all_finished_ = fields.at(1) == "true";
  } else if (word == "gone") {
    if (leaving_ < member.size && member.rank == 0) all_finished_ = false;
    peers_[from].gone = true;
  } else if (word == "failed") {
    fail_job(fields.at(1));
  }
}

void ControlPlane::check_peers() {
  const Clock::time_point now = Clock::now();
  // If this process was itself held up, as by SIGSTOP, the others' silence proves nothing.
  const bool overslept = now - std::exchange(checked_, now) > Seconds(1);
  const bool needed = waiting_ > 0 || !expecting_.empty();
  // Under a notice the training thread may be stuck in a collective, and never hear of it.
  if (failure_ && needed && hurried_patience_ && !std::exchange(reported_, true)) {
    std::fprintf(stderr, "dlrt: error on rank %d: %s.\n", member.rank, failure_->c_str());
  }
  if (failure_) return;

  const bool busy = needed || now < peer_waits_until_;
  const Seconds patience = std::min(hurried_patience_.value_or(usual_patience), member.timeout);
  std::vector<int> silent;
  std::vector<int> gone;
  for (int rank = member.rank == 0 ? 1 : 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (!busy || overslept) peer.asked.reset();
    if (peer.gone) {
      if (needed) gone.push_back(rank);
    } else if (peer.asked) {
      if (now - *peer.asked > patience) silent.push_back(rank);
    } else if (busy && now - peer.heard > patience / 4) {
      peer.asked = now;
      send(rank, own_channel, packed(member.rank == 0 ? "hello" : "ping"));
    } else if (member.rank == 0 && now - peer.heard > keep_alive) {
      peer.heard = now;
      send(rank, own_channel, packed("hello"));
    }
  }
  if (!gone.empty()) {
    fail_job(
        fmt::format("{} left the job early. See the output there for the cause", describe(gone)));
  } else if (!silent.empty()) {
    fail_job(fmt::format("no answer from {} for {:.0f} s: it is dead, or cannot be reached",
                         describe(silent), patience.count()));
  }
}

void ControlPlane::fail_job(const std::string& why) {
  if (failure_) return;
  failure_ = why;
  if (member.rank == 0) to_others(own_channel, packed("failed", why));
  changed_.notify_all();
}

std::string ControlPlane::describe(const std::vector<int>& ranks) const {
  std::set<std::string_view> hosts;
  for (const int rank : ranks) {
    if (rank < std::ssize(member.hosts) && hosts.size() < 4) hosts.insert(member.hosts[rank]);
  }
  if (hosts.empty()) return name_ranks(ranks);
  return fmt::format("{} (on {})", name_ranks(ranks), fmt::join(hosts, ", "));
}

}  // namespace dlrt
