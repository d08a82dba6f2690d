#include <atomic>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "helpers/helpers.h"
#include "helpers/hooked_disk.h"
#include "helpers/memory_disk.h"
#include "helpers/memory_kv_store.h"
#include "helpers/trainer.h"

namespace dlrt::test {
namespace {

enum class Fault {
  Kill,
  PowerCut,
  FullDisk,
  ShortWrite,
  IoError,
  Outage,
  CutUpload,
  FlipHere,
  FlipThere,
  Count
};

/// One job with a mirror, on one node or on two that share no disk; one fault; and the jobs after
/// it.
class FaultTrial {
 public:
  explicit FaultTrial(unsigned seed)
      : chance_(seed),
        fault_(static_cast<Fault>(seed % static_cast<int>(Fault::Count))),
        nodes_(seed % 4 == 3 ? 2 : 1),
        loses_disk_(below(2) == 0),
        keep_last_(1 + below(2)),
        remaining_(below(fault_ == Fault::Kill || fault_ == Fault::PowerCut ? 200 * nodes_ : 12)),
        lasts_(1 + below(3)) {
    for (bool& waits : waits_for_mirror_) waits = below(2) == 0;
    if (fault_ != Fault::Kill && fault_ != Fault::PowerCut) from_step_ = 1 + below(steps);
  }

  /// Returns whether the fault struck.
  bool run() {
    live();
    const bool flips = fault_ == Fault::FlipHere || fault_ == Fault::FlipThere;
    const bool destroyed_only_copy = flips && flip();
    const std::shared_ptr<MemoryDisk> disk = aftermath_ ? aftermath_ : disk_;
    if (loses_disk_) remove_tree(*disk, "/local");
    const int64_t promised = loses_disk_ || nodes_ > 1 ? in_mirror_ : on_disk_;
    const std::optional<int64_t> resumed = resume(disk, /*goes_on=*/true);
    if (!destroyed_only_copy) {
      EXPECT_GE(resumed.value_or(-1), promised);
    }
    // No one reads the mirror while the disk is good, so damage there can outlast that job.
    if (resumed && !(fault_ == Fault::FlipThere && !loses_disk_)) {
      remove_tree(*disk, "/local");
      EXPECT_EQ(resume(disk, false), *resumed + 2);
    }
    return struck_ || flips;
  }

 private:
  static constexpr int steps = 5;

  int below(size_t limit) { return static_cast<int>(chance_() % limit); }

  void on_nodes(const std::shared_ptr<FileSystem>& disk,
                const std::function<void(CheckpointManager&, const FineTuner&)>& body) const {
    on_ranks(nodes_, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
      const FineTuner tuner(nodes_);
      CheckpointManager checkpoints("/local/" + std::to_string(rank), tuner.state_with_base(),
                                    {.retention = {.keep_last = keep_last_},
                                     .staging_bytes = 4 << 20,
                                     .file_system = disk,
                                     .job = nodes_ > 1 ? job : nullptr,
                                     .mirror = "/mirror"});
      body(checkpoints, tuner);
    });
  }

  void live() {
    const auto hooked =
        std::make_shared<HookedDisk>(disk_, [this](auto operation, const Path& path) {
          const std::scoped_lock lock(mutex_);
          return strike(operation, path);
        });
    on_nodes(hooked, [&](CheckpointManager& checkpoints, const FineTuner& tuner) {
      tuner.resume(checkpoints);
      checkpoints.step();
      checkpoints.wait();
      for (int64_t step = 1; step <= steps; ++step) {
        step_ = step;
        try {
          tuner.train_and_save(checkpoints, step).wait();
          promise(on_disk_, step);
          if (!waits_for_mirror_[step - 1] && step < steps) continue;
          checkpoints.wait();
          promise(in_mirror_, step);
        } catch (const CheckpointError& error) {
          // Only a fault of the local disk may reach the trainer.
          EXPECT_TRUE(fault_ == Fault::FullDisk || fault_ == Fault::ShortWrite ||
                      fault_ == Fault::IoError)
              << error.what();
        }
      }
      checkpoints.close(false);
    });
  }

  void promise(int64_t& promised, int64_t step) {
    const std::scoped_lock lock(mutex_);
    if (!aftermath_) promised = std::max(promised, step);
  }

  bool strike(std::string_view operation, const Path& path) {
    if (operation == "rest") throw std::system_error(EIO, std::generic_category(), path.string());
    const bool is_local = path.string().starts_with("/local");
    const bool adds = operation == "write" || operation == "reserve" || operation == "create";
    const std::array<bool, static_cast<int>(Fault::Count)> applies{
        true,
        true,
        adds,
        operation == "write" && is_local,
        true,
        !is_local,
        operation == "write" && !is_local};
    if (!applies[static_cast<int>(fault_)] || step_ < from_step_ || aftermath_) return true;
    --remaining_;
    if (remaining_ >= 0 || remaining_ < -lasts_) return true;
    struck_ = true;
    if (fault_ == Fault::ShortWrite || fault_ == Fault::CutUpload) return false;
    if (fault_ != Fault::Kill && fault_ != Fault::PowerCut) {
      throw std::system_error(fault_ == Fault::FullDisk ? ENOSPC : EIO, std::generic_category(),
                              path.string());
    }
    aftermath_ = fault_ == Fault::Kill ? disk_->after_kill() : disk_->after_power_cut(&chance_);
    return true;
  }

  /// Returns whether that was the only copy of something that the last commit needs.
  bool flip() {
    const Path root =
        fault_ == Fault::FlipHere ? "/local/" + std::to_string(below(nodes_)) : "/mirror";
    Objects objects = open_store(root, disk_)->list({});
    const std::string last = CheckpointId{steps, 1, steps}.name();
    std::erase_if(objects, [&](const auto& object) {
      return object.second.bytes == 0 ||
             !(object.first.starts_with(last) || is_shared(object.first));
    });
    const auto& [key, status] = *std::next(objects.begin(), below(objects.size()));
    disk_->flip_byte(root / key, below(status.bytes));
    return fault_ == Fault::FlipThere && (loses_disk_ || nodes_ > 1);
  }

  /// The step that a new job restores, which must be whole; or nothing, if it refuses.
  std::optional<int64_t> resume(const std::shared_ptr<MemoryDisk>& disk, bool goes_on) const {
    std::atomic<int64_t> resumed = -1;
    on_nodes(disk, [&](CheckpointManager& checkpoints, const FineTuner& tuner) {
      try {
        resumed = tuner.resume(checkpoints);
      } catch (const CheckpointError& error) {
        EXPECT_THAT(error.what(), HasSubstr("every checkpoint that could be restored is damaged"));
        return;
      }
      const int64_t step = checkpoints.current_step();
      EXPECT_TRUE(tuner.is_whole_at(step));
      if (!goes_on) return;
      tuner.train_and_save(checkpoints, step + 1);
      tuner.train_and_save(checkpoints, step + 2);
      checkpoints.finish();
    });
    return resumed >= 0 ? std::optional(resumed.load()) : std::nullopt;
  }

  std::mt19937 chance_;
  const Fault fault_;
  const int nodes_;
  const bool loses_disk_;
  const int64_t keep_last_;
  int remaining_;    ///< Operations until the fault,
  const int lasts_;  ///< and how many it then fails.
  int64_t from_step_ = 0;
  std::array<bool, steps> waits_for_mirror_{};

  const std::shared_ptr<MemoryDisk> disk_ = std::make_shared<MemoryDisk>();
  std::mutex mutex_;
  std::atomic<int64_t> step_ = 0;
  std::shared_ptr<MemoryDisk> aftermath_;
  bool struck_ = false;
  int64_t on_disk_ = 0;
  int64_t in_mirror_ = 0;
};

/// A seed whose fault would come after the job's end does not count.
void try_faults(unsigned first_seed, int count) {
  const Warnings quiet;
  for (unsigned seed = first_seed; count > 0 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    if (FaultTrial(seed).run()) --count;
  }
}

TEST(Faults, TwoHundredGiveNoWrongRestoreAndLoseNoCommitThatHasACopyLeft) {
  try_faults(0, 200);
}

TEST(Faults, SoDoAFewThatTheSanitizersHaveTimeFor) {
  try_faults(1000, 12);
}

}  // namespace
}  // namespace dlrt::test
