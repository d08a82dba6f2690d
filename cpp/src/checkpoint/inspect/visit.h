#pragma once

#include "checkpoint/restore/location.h"
#include "checkpoint/save/staging.h"
#include "storage/scratch.h"

namespace dlrt {

/// A `Location` that one process reads by itself.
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

inline std::unique_ptr<Store> store_of(const Location& place) {
  return open_store(
      place.remote() != nullptr ? place.remote()->location : place.run->path().string(),
      local_file_system());
}

}  // namespace dlrt
