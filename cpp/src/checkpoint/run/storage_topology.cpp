#include "checkpoint/run/storage_topology.h"

#include <set>

#include "checkpoint/format/file_names.h"
#include "storage/scratch.h"
#include "support/report.h"

namespace dlrt {

StorageTopology find_topology(const RunDirectory& run, RankGroup& ranks) {
  if (!ranks.several()) return {};
  FileSystem& disk = run.disk();
  const std::string purpose = "the check for which ranks share a directory";
  // An exclusive create is decided by the file server, whatever a client has cached.
  const auto stand = [&](const std::string& name) {
    try {
      make_directories(disk, run.path());
      write_text(disk, run.path() / name, std::to_string(ranks.rank()));
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::file_exists) return name;
      fail<CheckpointError>("cannot write checkpoints: {}. Choose a writable directory.",
                            error.what());
    }
    return name;
  };
  const std::string name = ranks.decide(purpose, [&] { return stand(scratch_name()); });
  ranks.each(purpose, [&] { stand(name); });

  StorageTopology topology;
  const auto read_keeper = [&] {
    ranks.await(run.path(), [&] { return run.shows(name); });
    topology.keeper = std::stoi(read_text(disk, run.path() / name, 32));
    return std::to_string(topology.keeper);
  };
  topology.count = std::stoull(ranks.combine(purpose, read_keeper, [](const auto& keepers) {
    return std::to_string(std::set(keepers.begin(), keepers.end()).size());
  }));
  if (topology.keeper == ranks.rank()) disk.remove(run.path() / name);
  return topology;
}

}  // namespace dlrt
