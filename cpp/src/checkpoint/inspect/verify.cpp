#include "checkpoint/inspect/inspect.h"

#include "checkpoint/format/file_names.h"
#include "checkpoint/inspect/visit.h"
#include "checkpoint/load/state_loader.h"
#include "support/report.h"

namespace dlrt {

void verify_checkpoints(const std::string& location,
                        const std::function<void(const Value&)>& report) {
  Visit visit(location);
  Location& place = *visit.place;
  const bool is_remote = place.remote() != nullptr;
  std::vector<std::string> names;
  if (place.checkpoint) {
    names = {*place.checkpoint};
  } else {
    for (const Entry& entry : place.finder->list()) names.insert(names.begin(), entry.id.name());
  }
  if (names.empty()) fail<CheckpointError>("{} holds no checkpoint. Check the path.", location);

  FileSystem& disk = place.run->disk();
  for (size_t index = 0; index < names.size(); ++index) {
    const Path checkpoint = place.run->path() / names[index];
    std::string verdict = "good";
    Value problem;
    try {
      place.finder->load_one(names[index], is_remote,
                             [&](CheckpointReader& stored) { verify_all(stored, visit.staging); });
    } catch (const CorruptionError& damage) {
      const auto is_it = [&](const Entry& entry) { return entry.id.name() == names[index]; };
      if (!place.checkpoint && std::ranges::none_of(place.finder->list(), is_it))
        continue;  // A live job has pruned it.
      const bool lacks_files = !damage.files().empty() && !disk.exists(damage.files().front());
      verdict = !is_remote && lacks_files && disk.status(checkpoint / partial_name) ? "partial"
                                                                                    : "damaged";
      problem = damage.what();
    }
    // A store that cannot be read by range has left files there, and has passed the shared ones on.
    if (is_remote && index > 0) remove_tree(disk, place.run->path() / names[index - 1]);
    report(Value::Dict{{"name", names[index]}, {"verdict", verdict}, {"problem", problem}});
  }
}

}  // namespace dlrt
