#include "checkpoint/inspect/inspect.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/format/file_names.h"
#include "checkpoint/inspect/visit.h"
#include "checkpoint/mirror/fetch.h"
#include "checkpoint/mirror/run_identity.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// One checkpoint, as a listing shows it.
struct Row {
  Entry entry;
  size_t bytes = 0;
  size_t shared_bytes = 0;
  int64_t modified = 0;
  bool is_whole = false;
  Value::List places;
};

void add_rows(Store& store, const Listing& listing, const std::string& place,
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

}  // namespace

Value list_checkpoints(const std::string& location, std::optional<std::string> mirror) {
  const Visit visit(location);
  const Location& place = *visit.place;
  const auto store = store_of(place);
  const Listing listing = list_store(*store);
  std::map<std::string, Row> rows;
  add_rows(*store, listing,
           place.remote() != nullptr ? location.substr(0, location.find("://")) : "here", rows);

  nlohmann::json status;
  if (listing.objects.contains(status_name)) {
    status = nlohmann::json::parse(store->read({status_name}, {})[status_name], nullptr, false);
  }
  const bool is_given = mirror.has_value();
  if (const Value last = text_in(status, "mirror"); !mirror && !last.is_none())
    mirror = last.as<std::string>();
  if (!mirror && visit.place->remote() == nullptr) {
    if (std::string source = mirror_fetched_from(*visit.place->run); !source.empty())
      mirror = std::move(source);
  }
  try {
    if (const auto other = mirror ? open_store(*mirror, local_file_system()) : nullptr) {
      add_rows(*other, list_store(*other), "mirror", rows);
    }
  } catch (const std::exception& error) {
    if (is_given) throw;
    warn("the mirror's checkpoints are not listed: {}", error.what());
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

}  // namespace dlrt
