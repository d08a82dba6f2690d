#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <string>

#include "distributed/kv_store.h"
#include "distributed/launcher.h"

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace dlrt {

/// Connects to the job's store, which rank 0 starts unless the launcher has.
std::shared_ptr<KvStore> open_kv_store(const Launch& launch, double timeout);
/// Another connection to that store, once it runs.
c10::intrusive_ptr<c10d::Store> connect_store(const Launch& launch, double timeout);

/// A connection of its own to the store of a process group that torch has registered.
std::shared_ptr<KvStore> kv_store_of_group(const std::string& name);

/// Has the heartbeat count the group's collectives, for as long as the group lives.
void count_collectives_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
void count_collectives_of(const std::string& name);

}  // namespace dlrt
