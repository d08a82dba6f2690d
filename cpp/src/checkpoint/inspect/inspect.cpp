#include "checkpoint/inspect/inspect.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/format/file_names.h"
#include "checkpoint/format/storable.h"
#include "checkpoint/load/state_loader.h"
#include "checkpoint/restore/location.h"
#include "checkpoint/mirror/mirror.h"
#include "checkpoint/mirror/run_identity.h"
#include "checkpoint/save/file_planner.h"
#include "checkpoint/save/tensor_file.h"
#include "storage/scratch.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// A place, as one process reads it.
struct Visit {
  explicit Visit(const std::string& location) {
    if (is_url(location)) scratch.emplace();
    place = std::make_unique<Location>(location, local_file_system(),
                                       scratch ? scratch->path / scratch_name() : Path(), alone);
  }

  RankGroup alone{nullptr};
  std::optional<TemporaryDirectory> scratch;
  std::unique_ptr<Location> place;
  Staging staging{default_staging_bytes()};
};

/// One checkpoint, as a listing shows it.
struct Row {
  Entry entry;
  size_t bytes = 0;
  size_t shared_bytes = 0;
  int64_t modified = 0;
  bool is_whole = false;
  Value::List places;
};

void add_rows(Store& store, const Listing& listing, const char* place,
              std::map<std::string, Row>& rows) {
  Summaries summaries;
  listing.summarize(store, summaries, listing.checkpoints(), /*manifests=*/true, {});
  const std::vector<Entry> entries = listing.entries(summaries);
  const Lineage* newest = newest_lineage(entries, nullptr);
  const std::set<std::string> pins = pinned(entries, newest != nullptr ? *newest : Lineage{}, {});
  for (const Entry& entry : entries) {
    const std::string name = entry.id.name();
    const Summary& summary = summaries.at(name);
    const FileStatus& manifest = listing.objects.at(key_of(summary.entry.id, manifest_name));
    Row found{summary.entry, manifest.bytes, 0, manifest.modified, !summary.entry.damaged};
    for (const std::string& file : summary.files) {
      auto object = listing.objects.find(fmt::format("{}/{}", name, file));
      if (object == listing.objects.end())
        object = listing.objects.find(key_of(summary.entry.id, file));
      const size_t bytes = object != listing.objects.end() ? object->second.bytes : 0;
      found.is_whole = found.is_whole && bytes > 0;
      found.bytes += bytes;
      if (is_shared(file)) found.shared_bytes += bytes;
    }
    Row& row = rows.try_emplace(name, found).first->second;
    row.entry.metrics.merge(found.entry.metrics);
    row.entry.pinned = row.entry.pinned || pins.contains(name);
    row.entry.abandoned = row.entry.abandoned || entry.abandoned;
    row.bytes = std::max(row.bytes, found.bytes);
    row.shared_bytes = std::max(row.shared_bytes, found.shared_bytes);
    row.modified = std::min(row.modified, found.modified);
    const bool is_part = listing.objects.contains(key_of(summary.entry.id, partial_name));
    row.places.emplace_back(fmt::format("{}{}", place,
                                        found.is_whole ? ""
                                        : is_part      ? " (part)"
                                                       : " (damaged)"));
  }
}

Value value_of(const Row& row) {
  return Value::Dict{{"name", row.entry.id.name()},
                     {"step", row.entry.id.step},
                     {"bytes", row.bytes},
                     {"shared_bytes", row.shared_bytes},
                     {"time", static_cast<double>(row.modified) / 1e9},
                     {"metrics", Value::Dict(row.entry.metrics.begin(), row.entry.metrics.end())},
                     {"pinned", row.entry.pinned},
                     {"abandoned", row.entry.abandoned},
                     {"finite", !row.entry.description || row.entry.description->finite},
                     {"resume_point", row.entry.is_resume_point()},
                     {"places", row.places}};
}

Value text_in(const nlohmann::json& status, const char* key) {
  return status.contains(key) && status[key].is_string() ? Value(status[key].get<std::string>())
                                                         : Value();
}

std::unique_ptr<Store> store_of(const Location& place) {
  return open_store(
      place.remote() != nullptr ? place.remote()->location : place.run->path().string(),
      local_file_system());
}

}  // namespace

Value load(const std::string& location, const LoadOptions& options) {
  require(!(options.best && options.step), "load takes a step or the best, not both");
  Visit visit(location);
  require(!visit.place->checkpoint || !(options.best || options.step),
          "{} is one checkpoint. To choose among several, name its run.", location);
  Value tree;
  const CheckpointReader& stored =
      visit.place->load({options.step, options.best}, [&](CheckpointReader& checkpoint) {
        tree = load_tree(checkpoint, visit.staging, options.only);
      });
  if (const auto& names = stored.manifest.nonfinite; !names.empty())
    warn("{} holds NaN or infinity in {}.", stored.path.filename().string(), names.front());
  Value::Dict result = tree.as<Value::Dict>();
  result.emplace_back("name", stored.path.filename().string());
  return result;
}

Value read_checkpoint(const std::filesystem::path& directory) {
  RunDirectory run(local_file_system(), directory);
  const std::vector<CheckpointId> ids = run.list();
  if (ids.empty()) fail<CheckpointError>("{} holds no checkpoint", run.path().string());
  CheckpointReader checkpoint(run.disk(), run.path() / ids.front().name());
  Staging staging(default_staging_bytes());
  return load_tree(checkpoint, staging);
}

Value list_checkpoints(const std::string& location, std::optional<std::string> mirror) {
  const Visit visit(location);
  const Location& place = *visit.place;
  const auto store = store_of(place);
  const Listing listing = list_store(*store);
  std::map<std::string, Row> rows;
  add_rows(*store, listing, place.remote() != nullptr ? "s3" : "here", rows);

  nlohmann::json status;
  if (listing.objects.contains(status_name)) {
    status = nlohmann::json::parse(store->read({status_name}, {})[status_name], nullptr, false);
  }
  const bool is_given = mirror.has_value();
  if (const Value last = text_in(status, "mirror"); !mirror && !last.is_none())
    mirror = last.as<std::string>();
  try {
    if (const auto other = mirror ? open_store(*mirror, local_file_system()) : nullptr) {
      add_rows(*other, list_store(*other), "mirror", rows);
    }
  } catch (const std::exception& error) {
    if (is_given) throw;
    warn("the mirror is left out: {}", error.what());
  }

  std::vector<Row> sorted;
  for (auto& [name, row] : rows) {
    if (place.checkpoint.value_or(name) == name) sorted.push_back(std::move(row));
  }
  std::ranges::sort(sorted,
                    [](const Row& a, const Row& b) { return b.entry.id.newer_than(a.entry.id); });
  Value::List checkpoints(sorted.size());
  std::ranges::transform(sorted, checkpoints.begin(), value_of);
  const std::string run_id = run_id_of(*store, listing);
  return Value::Dict{{"run_id", run_id.empty() ? Value() : Value(run_id)},
                     {"status", text_in(status, "status")},
                     {"mirror", mirror ? Value(*mirror) : Value()},
                     {"checkpoints", std::move(checkpoints)}};
}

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
      const bool lacks_files = !damage.files().empty() && !disk.exists(damage.files().front());
      verdict = !is_remote && lacks_files && disk.status(checkpoint / partial_name) ? "partial"
                                                                                    : "damaged";
      problem = damage.what();
    }
    // The one before has passed its shared files on, so two at most are on the disk.
    if (is_remote && index > 0) remove_tree(disk, place.run->path() / names[index - 1]);
    report(Value::Dict{{"name", names[index]}, {"verdict", verdict}, {"problem", problem}});
  }
}

Value set_pinned(const std::string& location, std::optional<int64_t> step,
                 std::optional<std::string> mirror, bool is_pinned) {
  const Visit visit(location);
  const Location& place = *visit.place;
  require(place.checkpoint.has_value() != step.has_value(),
          "name one checkpoint, or a run and a --step");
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
    warn("the mirror is left out, and gets the pin from the next job: {}", error.what());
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

void write_safetensors(const Path& file, const NamedTensors& tensors) {
  std::vector<TensorRecord> records;
  FilePlan plan;
  for (const auto& [name, tensor] : tensors) {
    check_storable(name, tensor);
    plan.extents.push_back({.bytes = tensor.nbytes(), .item = records.size()});
    records.push_back(record_of(name, tensor));
  }
  place_extents(plan, records);
  const std::string header = safetensors_header(plan, records);
  const auto out = local_file_system()->create(file, Access::Cached);
  out->write(0, std::as_bytes(std::span(header)));
  for (const Extent& extent : plan.extents) {
    const at::Tensor dense = tensors[extent.item].second.contiguous();
    out->write(header.size() + extent.begin,
               {static_cast<const std::byte*>(dense.const_data_ptr()), extent.bytes});
  }
  out->sync();
}

}  // namespace dlrt
