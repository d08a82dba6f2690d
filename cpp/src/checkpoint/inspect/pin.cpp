#include "checkpoint/inspect/inspect.h"

#include <algorithm>

#include "checkpoint/format/file_names.h"
#include "checkpoint/inspect/visit.h"
#include "checkpoint/mirror/run_identity.h"
#include "support/report.h"

namespace dlrt {

Value set_pinned(const std::string& location, std::optional<int64_t> step,
                 std::optional<std::string> mirror, bool is_pinned) {
  const Visit visit(location);
  const Location& place = *visit.place;
  require(place.checkpoint.has_value() != step.has_value(),
          "give either the path of one checkpoint, or the path of a run and --step");
  const bool needs_mirror = mirror.has_value() || !is_pinned;
  if (!mirror && place.remote() == nullptr) mirror = place.run->status_field("mirror");
  std::vector<std::pair<std::unique_ptr<Store>, Listing>> places;
  places.emplace_back(store_of(place), list_store(*store_of(place)));
  try {
    if (auto other =
            mirror && !mirror->empty() ? open_store(*mirror, local_file_system()) : nullptr) {
      Listing listing = list_store(*other);
      if (place.remote() == nullptr) common_run_id(*place.run, *other, listing);
      places.emplace_back(std::move(other), std::move(listing));
    }
  } catch (const CheckpointError& error) {
    if (needs_mirror) throw;
    warn("cannot reach the mirror, so the next job will copy the pin there: {}", error.what());
  }
  std::vector<Entry> all;
  for (const auto& [store, listing] : places)
    std::ranges::move(listing.entries({}), std::back_inserter(all));
  std::ranges::sort(all, &CheckpointId::newer_than, &Entry::id);

  // A pin goes to the step's newest save, and an unpin to all of them.
  std::vector<CheckpointId> ids;
  for (const Entry& entry : all) {
    const bool is_named = step ? entry.id.step == *step : entry.id.name() == place.checkpoint;
    if (is_named && (ids.empty() || (!is_pinned && ids.back() != entry.id)))
      ids.push_back(entry.id);
  }
  if (ids.empty()) {
    fail<CheckpointError>("{} has no such checkpoint. It has steps [{}].",
                          places.front().first->location, fmt::join(steps_of(all), ", "));
  }
  Value::List changed;
  for (const auto& [store, listing] : places) {
    for (const CheckpointId& id : ids) {
      if (!listing.has(id)) continue;
      store->put({{.key = (is_pinned ? pinned_file : unpinned_file).of(id), .text = "\n"}}, {});
      store->remove({(is_pinned ? unpinned_file : pinned_file).of(id)}, {});
      if (is_pinned && !list_store(*store).has(id)) {
        fail<CheckpointError>("a running job has just pruned {} from {}", id.name(),
                              store->location);
      }
      changed.emplace_back(Value::Dict{{"name", id.name()}, {"place", store->location}});
    }
  }
  return changed;
}

}  // namespace dlrt
