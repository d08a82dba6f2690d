#include "data/saved_layout.h"

#include <algorithm>
#include <bit>

#include "support/report.h"

namespace dlrt {
namespace {

using SourcePart = data::Layout::Part;

data::Layout layout_in(const Value* saved) {
  data::Layout layout;
  if (saved == nullptr) return layout;
  layout.is_mixture = saved->at("is_mixture").as<bool>();
  for (const Value& part : saved->at("parts").as<Value::List>()) {
    layout.parts.push_back({part.at("size").as<int64_t>(), part.at("block").as<int64_t>(),
                            part.at("window").as<int64_t>(), part.at("weight").as<double>(),
                            std::bit_cast<uint64_t>(part.at("name").as<int64_t>()),
                            std::bit_cast<uint64_t>(part.at("shards").as<int64_t>())});
  }
  return layout;
}

std::shared_ptr<const MixtureStart> start_in(const Value& saved) {
  MixtureStart start{saved.at("start_epoch").as<int64_t>(),
                     saved.at("start_position").as<int64_t>()};
  for (const Value& part : saved.at("parts").as<Value::List>())
    start.taken.push_back(part.at("taken").as<int64_t>());
  return std::make_shared<MixtureStart>(std::move(start));
}

EpochSize epoch_in(const Value& saved) {
  return {saved.at("length").as<int64_t>(), saved.at("unit").as<int64_t>()};
}

bool has_same_order(const SourcePart& a, const SourcePart& b) {
  return a.size == b.size && a.block == b.block && a.window == b.window && a.shards == b.shards;
}

}  // namespace

Value save_layout(const data::Layout& layout, EpochSize epoch, const Cursor& cursor) {
  MixtureStart start = cursor.mixture_start ? *cursor.mixture_start : MixtureStart{};
  start.taken.resize(layout.parts.size());
  Value::List parts;
  for (size_t i = 0; i < layout.parts.size(); ++i) {
    const SourcePart& part = layout.parts[i];
    parts.emplace_back(Value::Dict{{"size", part.size},
                                   {"block", part.block},
                                   {"window", part.window},
                                   {"weight", part.weight},
                                   {"name", std::bit_cast<int64_t>(part.name)},
                                   {"shards", std::bit_cast<int64_t>(part.shards)},
                                   {"taken", start.taken[i]}});
  }
  return Value::Dict{{"is_mixture", layout.is_mixture},
                     {"length", epoch.length},
                     {"unit", epoch.unit},
                     {"start_epoch", start.epoch},
                     {"start_position", start.position},
                     {"parts", std::move(parts)}};
}

std::optional<std::string> layout_mismatch(const Value* saved, const data::Layout& layout,
                                           bool is_inside_epoch) {
  const data::Layout before = layout_in(saved);
  if (before.is_mixture && layout.is_mixture) {
    // Its sources are inside their own epochs at any time.
    // Other locations alone are no change, since a dataset may have been moved.
    const auto is_same = [&](const SourcePart& was, const SourcePart& now) {
      const bool is_elsewhere = was.name != now.name && was.name != 0 &&
                                std::ranges::count(layout.parts, was.name, &SourcePart::name) > 0;
      return has_same_order(was, now) && !is_elsewhere;
    };
    const auto differs = std::ranges::mismatch(before.parts, layout.parts, is_same).in1;
    if (differs == before.parts.end()) return std::nullopt;
    return fmt::format(
        "Source {} of the mixture, which had {} samples, has been removed, moved or changed. Keep "
        "it in its place, with the weight 0 if it is no longer wanted, and add new ones at the "
        "end.",
        differs - before.parts.begin(), differs->size);
  }
  const bool is_unchanged = before.is_mixture == layout.is_mixture &&
                            std::ranges::equal(before.parts, layout.parts, has_same_order);
  if (is_unchanged || !is_inside_epoch) return std::nullopt;
  return "It was saved in the middle of an epoch, whose order would now differ: the dataset has "
         "moved to or from S3, become or ceased to be a mixture, or has other shards. Use the same "
         "dataset, "
         "or leave the loader out of the restore.";
}

std::shared_ptr<const MixtureStart> load_mixture_start(const Value* saved,
                                                       const data::Layout& layout, EpochSize epoch,
                                                       Cursor was, const Cursor& now) {
  const data::Layout before = layout_in(saved);
  if (!layout.is_mixture) return nullptr;
  MixtureStart start{now.epoch, now.position};
  if (saved == nullptr || !before.is_mixture) return std::make_shared<MixtureStart>(start);
  was.mixture_start = start_in(*saved);
  const EpochSize saved_epoch = epoch_in(*saved);
  if (saved_epoch == epoch &&
      std::ranges::equal(before.parts, layout.parts, {}, &SourcePart::weight, &SourcePart::weight))
    return was.mixture_start;
  start.taken = taken_before(before.parts, saved_epoch, was);
  return std::make_shared<MixtureStart>(start);
}

Value layout_moved_to(const Value& saved, Cursor was, int64_t epoch, int64_t position) {
  const data::Layout layout = layout_in(&saved);
  was.mixture_start = start_in(saved);
  const MixtureStart start{epoch, position, taken_before(layout.parts, epoch_in(saved), was)};
  return save_layout(layout, epoch_in(saved),
                     {.mixture_start = std::make_shared<MixtureStart>(start)});
}

}  // namespace dlrt
