#include "checkpoint/manager/save_schedule.h"

#include "checkpoint/run/default_directory.h"
#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// Of each save in an hour that is due by time, when it comes and whether it is transient.
std::vector<std::pair<int, bool>> saves_in_an_hour(const CheckpointOptions& options, double stall,
                                                   double upload) {
  DeadlineEstimator estimator(std::nullopt);
  const SaveSchedule::Clock::time_point start;
  SaveSchedule schedule(options, estimator, start);
  std::vector<std::pair<int, bool>> saves;
  for (int second = 1; second <= 3600; ++second) {
    const auto now = start + std::chrono::seconds(second);
    const SaveSchedule::Due due = schedule.due_by_time(now);
    if (due == SaveSchedule::Due::No) continue;
    saves.emplace_back(second, due == SaveSchedule::Due::Transient);
    schedule.note_save(saves.back().second, SaveSchedule::Seconds(stall), now);
    estimator.uploaded(SaveSchedule::Seconds(upload), 1);
  }
  return saves;
}

TEST(SaveSchedule, SavesAsOftenAsStallsAndUploadsAllowWithinItsBounds) {
  for (const auto& [stall, upload, interval] : {std::tuple(0.01, 1.0, 30),
                                                {1.0, 1.0, 100},
                                                {0.01, 60.0, 120},
                                                {20.0, 1.0, 600},
                                                {0.01, 900.0, 600}}) {
    const auto saves = saves_in_an_hour({}, stall, upload);
    EXPECT_EQ(saves.at(saves.size() - 1).first - saves.at(saves.size() - 2).first, interval);
    for (const auto& [second, is_transient] : saves) EXPECT_EQ(is_transient, second % 600 != 0);
  }
}

TEST(SaveSchedule, EitherKindOfSaveByTimeCanBeTurnedOff) {
  EXPECT_EQ(saves_in_an_hour({.continuous_seconds = std::nullopt}, 0, 0).size(), 6);
  EXPECT_EQ(saves_in_an_hour({.every_seconds = std::nullopt}, 0, 0).size(), 0);
}

TEST(DirectoryForUrl, IsOnTheInstanceStoreWhereThereIsOne) {
  const TemporaryDirectory root;
  const auto is_below_root = [&](const Path& path) {
    return path.string().starts_with(root.path.string());
  };
  EXPECT_FALSE(is_below_root(directory_for_url("s3://b/a", root.path)));
  std::filesystem::create_directories(root.path / "opt/dlami/nvme");
  EXPECT_TRUE(is_below_root(directory_for_url("s3://b/a", root.path)));
  EXPECT_NE(directory_for_url("s3://b/a", root.path), directory_for_url("s3://b/c", root.path));
}

}  // namespace
}  // namespace dlrt::test
