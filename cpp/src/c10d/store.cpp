#include "c10d/store.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "distributed/control_plane.h"
#include "support/heartbeat.h"
#include "support/report.h"

namespace dlrt {
namespace {

class C10dKvStore final : public KvStore {
 public:
  explicit C10dKvStore(c10::intrusive_ptr<c10d::Store> store,
                       c10::intrusive_ptr<c10d::Store> origin = {})
      : origin_(std::move(origin)), store_(std::move(store)) {}

  std::shared_ptr<KvStore> connect() override {
    return std::make_shared<C10dKvStore>(store_->clone());
  }

  std::shared_ptr<KvStore> within(const std::string& prefix) override {
    return std::make_shared<C10dKvStore>(c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                                         origin_);
  }

  void set(const Entries& entries) override {
    std::vector<std::string> keys;
    std::vector<std::vector<uint8_t>> values;
    for (const auto& [key, value] : entries) {
      keys.push_back(key);
      values.emplace_back(value.begin(), value.end());
    }
    if (!keys.empty()) store_->multiSet(keys, values);
  }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    if (keys.empty()) return {};
    // A job's keep-alive messages end each wait long before this.
    store_->wait(keys, std::chrono::days(20));
    std::vector<std::string> values;
    for (const auto& value : store_->multiGet(keys))
      values.emplace_back(value.begin(), value.end());
    return values;
  }

  bool has(const std::string& key) override { return store_->check({key}); }
  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }
  void erase(const std::string& key) override { store_->deleteKey(key); }

 private:
  c10::intrusive_ptr<c10d::Store> origin_;  ///< Kept since it may own the server.
  c10::intrusive_ptr<c10d::Store> store_;
};

c10::intrusive_ptr<c10d::Store> tcp_store(const Launch& launch, double timeout, bool serves) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(launch.port);
  options.isServer = serves;
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = std::chrono::ceil<std::chrono::milliseconds>(ControlPlane::Seconds(timeout));
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.host, options);
  } catch (const c10::Error& error) {
    fail<PeerError>(
        "{} at {}:{} ({:.200}). Check MASTER_ADDR, {}",
        serves ? "cannot start the job's rendezvous store" : "cannot reach rank 0's store",
        launch.host, launch.port, error.what_without_backtrace(),
        serves ? "and set MASTER_PORT to a free port."
               : "that rank 0 has started, and that the firewall lets the nodes reach each other.");
  }
}

}  // namespace

std::shared_ptr<KvStore> open_kv_store(const Launch& launch, double timeout) {
  const bool serves = launch.rank == 0 && !launch.has_store;
  const c10::intrusive_ptr<c10d::Store> store = tcp_store(launch, timeout, serves);
  // It lasts as long as the process, since another rank may already be making its next attempt.
  static auto* served = new std::map<int, c10::intrusive_ptr<c10d::Store>>;
  if (serves) served->try_emplace(launch.port, store);
  return std::make_shared<C10dKvStore>(store);
}

c10::intrusive_ptr<c10d::Store> connect_store(const Launch& launch, double timeout) {
  return tcp_store(launch, timeout, false);
}

std::shared_ptr<KvStore> kv_store_of_group(const std::string& name) {
  const auto store = c10d::resolve_process_group(name)->getStore();
  return std::make_shared<C10dKvStore>(store->clone(), store);
}

void count_collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  heartbeat::count_collectives_with([weak = c10::weak_intrusive_ptr<c10d::ProcessGroup>(group)] {
    const auto alive = weak.lock();
    if (!alive) fail("the process group is gone");
    return static_cast<int64_t>(alive->getSequenceNumberForGroup());
  });
}

void count_collectives_of(const std::string& name) {
  count_collectives_of(c10d::resolve_process_group(name));
}

}  // namespace dlrt
