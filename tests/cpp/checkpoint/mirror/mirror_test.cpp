#include <atomic>
#include <future>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/listing.h"
#include "dlrt/spot.h"
#include "helpers/helpers.h"
#include "helpers/hooked_disk.h"
#include "helpers/memory_disk.h"
#include "helpers/memory_kv_store.h"
#include "helpers/trainer.h"
#include "support/threads.h"

namespace dlrt::test {
namespace {

/// A disk on which the copying of tensors to /mirror can be held up, or fail.
class SlowMirror : public ::testing::Test {
 protected:
  CheckpointOptions options(Retention retention = {.keep_last = 1}) {
    return {.retention = std::move(retention), .file_system = disk, .mirror = "/mirror"};
  }

  void await_held() const {
    ASSERT_TRUE(poll_until(std::chrono::seconds(60), [&] { return waiting > 0; }));
  }

  std::jthread release_after(std::chrono::milliseconds delay) {
    return std::jthread([this, delay] {
      await_held();
      std::this_thread::sleep_for(delay);
      holds = false;
    });
  }

  std::vector<int64_t> steps_in(const Path& root) const {
    std::vector<int64_t> steps;
    for (const auto& id : list_store(*open_store(root, memory)).checkpoints())
      steps.push_back(id.step);
    return steps;
  }

  Warnings warnings;
  std::atomic<bool> holds = false;
  std::atomic<int> waiting = 0;
  std::atomic<int> failures_left = 0;
  std::mutex mutex;
  std::vector<int64_t> committed;  ///< In the mirror, in order.
  std::shared_ptr<MemoryDisk> memory = std::make_shared<MemoryDisk>();
  std::shared_ptr<FileSystem> disk =
      std::make_shared<HookedDisk>(memory, [this](auto operation, const Path& path) {
        if (!path.string().starts_with("/mirror")) return true;
        if (operation == "reserve" && failures_left > 0) {
          --failures_left;
          std::this_thread::sleep_for(std::chrono::milliseconds(50));  // Until a wait has begun.
          throw std::system_error(EIO, std::generic_category());
        }
        if (operation == "reserve" && holds) {
          ++waiting;
          poll_until(std::chrono::seconds(60), [&] { return !holds; });
        }
        if (operation == "rename" && path.filename() == manifest_name) {
          const std::scoped_lock lock(mutex);
          committed.push_back(CheckpointId::parse(path.parent_path().filename().string())
                                  .value_or(CheckpointId{})
                                  .step);
        }
        return true;
      });
};

TEST_F(SlowMirror, StallsNoSaveAndSkipsToTheNewestButKeepsMilestonesAndTheBest) {
  const FineTuner tuner;
  CheckpointManager checkpoints("/local", tuner.state_with_base(), options({1, 4, Best{"loss"}}));
  holds = true;
  for (int64_t step = 1; step <= 7; ++step) {
    const SaveHandle saved = tuner.train_and_save(checkpoints, step);
    saved.record({{"loss", step == 2 ? 0.1 : 0.5}});
    saved.wait();
    await_held();
  }
  EXPECT_THAT(steps_in("/local"), ElementsAre(7, 4, 2, 1)) << "what is being copied must stay";
  EXPECT_THAT(steps_in("/mirror"), IsEmpty());
  holds = false;
  checkpoints.finish();
  EXPECT_THAT(committed, ::testing::UnorderedElementsAre(1, 2, 4, 7));
  EXPECT_THAT(steps_in("/mirror"), ElementsAre(7, 4, 2));
  EXPECT_THAT(steps_in("/local"), ElementsAre(7, 4, 2));
  EXPECT_THAT(warnings.seen, IsEmpty());
}

TEST_F(SlowMirror, AnUploadThatGoesWellAfterAnOutageMayOutlastTheTimeOut) {
  const Trainer trainer;
  CheckpointOptions given = options();
  given.mirror_timeout = 0.1;
  CheckpointManager checkpoints("/local", trainer.state(), given);
  failures_left = 1;
  holds = true;
  checkpoints.save(1);
  const std::jthread release = release_after(std::chrono::milliseconds(200));
  checkpoints.wait();
  EXPECT_THAT(steps_in("/mirror"), ElementsAre(1));
}

TEST_F(SlowMirror, EachSpellOfFailedPruningIsWarnedOfOnceAndLosesNothing) {
  const Trainer trainer;
  CheckpointOptions given = options();
  std::atomic<int64_t> refused_after = 1;  // The first step has nothing to prune.
  given.file_system = std::make_shared<HookedDisk>(disk, [&](auto operation, const Path& path) {
    if (operation != "remove" || !path.string().starts_with("/mirror") ||
        path.filename() != manifest_name)
      return true;
    const std::scoped_lock lock(mutex);
    if (committed.back() == 4) return true;
    refused_after = committed.back();
    throw std::system_error(EACCES, std::generic_category());
  });
  CheckpointManager checkpoints("/local", trainer.state(), given);
  for (int64_t step = 1; step <= 6; ++step) {
    checkpoints.save(step);
    checkpoints.wait();  // Which does not wait for pruning.
    ASSERT_TRUE(poll_until(std::chrono::seconds(60), [&] {
      return step == 4 ? steps_in("/mirror").size() == 1 : refused_after == step;
    }));
  }
  checkpoints.finish();
  const auto says = HasSubstr("cannot prune /mirror");
  EXPECT_THAT(warnings.seen, ElementsAre(says, says));
  EXPECT_THAT(steps_in("/mirror"), ElementsAre(6, 5, 4));
}

TEST_F(SlowMirror, ClosingAfterAnErrorLetsARetryFinish) {
  const Trainer trainer;
  std::jthread release;
  try {
    CheckpointManager checkpoints("/local", trainer.state(), options());
    failures_left = 1;
    holds = true;
    checkpoints.save(1).wait();
    await_held();
    release = release_after(std::chrono::milliseconds(100));
    throw std::domain_error("the loop's own error");
  } catch (const std::domain_error&) {
    EXPECT_THAT(steps_in("/mirror"), ElementsAre(1));
  }
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("only on the local disk")));
}

TEST_F(SlowMirror, ClosingAfterAnErrorDoesNotSitOutAnOutage) {
  const Trainer trainer;
  failures_left = 1'000'000;
  try {
    CheckpointManager checkpoints("/local", trainer.state(), options());
    checkpoints.save(1).wait();
    throw std::domain_error("the loop's own error");
  } catch (const std::domain_error&) {
    EXPECT_THAT(warnings.seen, ::testing::Contains(AllOf(HasSubstr("NOT in the mirror"),
                                                         HasSubstr("the last attempt failed"))));
  }
}

/// Lets the held upload go on once the manager has asked for the deadline twice, and so has
/// hurried.
struct StopAtOnce final : StopSignal {
  Action check() override { return stopping() ? Action::Stop : Action::Continue; }
  bool stopping() override { return stops; }
  std::optional<std::chrono::system_clock::time_point> stop_deadline() override {
    if (stops && ++asked == 2) on_hurry();
    return std::nullopt;
  }

  bool stops = false;
  int asked = 0;
  std::function<void()> on_hurry;
};

TEST_F(SlowMirror, AtANoticeAnOlderUploadGivesWayAndPreemptedComesOnceTheNewestIsThere) {
  const Trainer trainer;
  const auto signal = std::make_shared<StopAtOnce>();
  signal->on_hurry = [&] { holds = false; };
  CheckpointOptions given = options();
  given.watcher = signal;
  CheckpointManager checkpoints("/local", trainer.state(), given);
  holds = true;
  checkpoints.save(1).wait();
  await_held();
  signal->stops = true;
  EXPECT_THAT([&] { checkpoints.step(); },
              ThrowsMessage<Preempted>(HasSubstr("step 2 is saved in /local and in /mirror")));
  EXPECT_THAT(committed, ElementsAre(2));
  EXPECT_THAT(warnings.seen, IsEmpty());
}

TEST_F(SlowMirror, WhenTheNoticeRunsOutPreemptedSaysWhatTheMirrorLacks) {
  const Trainer trainer;
  const auto watcher = std::make_shared<SpotWatcher>(SpotOptions{.signals = {}, .grace = 1});
  CheckpointOptions given = options();
  given.watcher = watcher;
  CheckpointManager checkpoints("/local", trainer.state(), given);
  checkpoints.save(1);
  checkpoints.wait();
  holds = true;
  watcher->trigger();
  const auto says =
      HasSubstr("step 2 is in /local, but NOT in the mirror /mirror, whose last upload was step 1");
  EXPECT_THAT([&] { checkpoints.step(); }, ThrowsMessage<Preempted>(says));
  holds = false;
  EXPECT_THAT(warnings.seen, ::testing::Contains(says));
}

TEST_F(SlowMirror, AnUploadThatOutlastsANoticeIsWarnedOfBeforeOneComes) {
  const Trainer trainer;
  CheckpointOptions given = options();
  given.watcher = std::make_shared<SpotWatcher>(SpotOptions{.signals = {}, .grace = 0.2});
  CheckpointManager checkpoints("/local", trainer.state(), given);
  holds = true;
  checkpoints.save(1).wait();
  await_held();
  std::this_thread::sleep_for(std::chrono::milliseconds(250));
  holds = false;
  checkpoints.finish();
  EXPECT_THAT(
      warnings.seen,
      ElementsAre(AllOf(HasSubstr("would not finish within the 0.2 s of a preemption notice"),
                        HasSubstr("MB/s"))));
}

TEST_F(SlowMirror, AJobThatIsOvertakenInMidUploadDeletesNothingAndStops) {
  const FineTuner old_tuner;
  CheckpointManager old_job("/old", old_tuner.state_with_base(), options());
  old_tuner.resume(old_job);
  for (int64_t step = 1; step <= 2; ++step) {
    old_tuner.train_and_save(old_job, step);
    old_job.wait();
  }
  holds = true;
  old_tuner.train_and_save(old_job, 50).wait();
  await_held();

  CheckpointOptions unhindered = options();
  unhindered.file_system = memory;
  const auto successor = [&](const Path& directory, int64_t from) {
    const FineTuner tuner;
    CheckpointManager checkpoints(directory, tuner.state_with_base(), unhindered);
    EXPECT_EQ(checkpoints.restore(), from);
    EXPECT_TRUE(tuner.is_whole_at(from));
    tuner.train_and_save(checkpoints, from + 1);
    checkpoints.finish();
  };
  successor("/new", 2);
  holds = false;
  const auto end = [&] {
    old_job.wait();
    old_job.close();
  };
  EXPECT_THAT(end, ThrowsMessage<CheckpointError>(HasSubstr("another job has taken over /mirror")));
  successor("/newer", 3);
}

TEST_F(SlowMirror,
       OnNodesThatShareNoDiskPartsThatNeverReachedTheMirrorAreResumedWhileAllDisksSurvive) {
  std::shared_ptr<MemoryDisk> at_the_kill;
  const auto job_of = [&](const std::shared_ptr<FileSystem>& given, int rank,
                          const std::shared_ptr<ControlPlane>& job, const Trainer& trainer) {
    CheckpointOptions own = options();
    own.file_system = given;
    own.job = job;
    return std::make_unique<CheckpointManager>("/node" + std::to_string(rank / 2), trainer.state(),
                                               own);
  };
  on_ranks(4, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
    const Trainer trainer;
    const auto checkpoints = job_of(disk, rank, job, trainer);
    for (int64_t step = 1; step <= 4; ++step) {
      trainer.train(*checkpoints, step);
      checkpoints->save(step).wait();
      if (step == 1) checkpoints->wait();
      if (rank == 0 && step == 1) holds = true;
      if (rank == 0 && step == 2) await_held();
    }
    if (rank == 0) {
      at_the_kill = memory->after_kill();
      holds = false;
    }
    checkpoints->finish();
  });
  EXPECT_THAT(committed, ElementsAre(1, 2, 4));
  EXPECT_THAT(steps_in("/mirror"), ElementsAre(4));
  EXPECT_THAT(steps_in("/node1"), ::testing::IsSubsetOf({4, 2}));

  const std::shared_ptr<MemoryDisk> one_node_lost = at_the_kill->after_kill();
  remove_tree(*one_node_lost, "/node1");
  for (const auto& trial : {std::pair(at_the_kill, 4), std::pair(one_node_lost, 1)}) {
    on_ranks(4, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
      const Trainer trainer;
      EXPECT_EQ(job_of(trial.first, rank, job, trainer)->restore(), trial.second);
      EXPECT_TRUE(trainer.is_wholly_at(trial.second));
    });
  }
  EXPECT_THAT(warnings.seen, IsEmpty());
}

TEST_F(SlowMirror, GetsAllThatKeepLastKeepsTheNewestFirst) {
  const Trainer trainer;
  CheckpointManager checkpoints("/local", trainer.state(), options({3}));
  holds = true;
  for (int64_t step = 1; step <= 6; ++step) {
    checkpoints.save(step).wait();
    await_held();
  }
  holds = false;
  checkpoints.finish();
  EXPECT_THAT(committed, ElementsAre(1, 6, 5, 4));
}

TEST_F(SlowMirror, ASharedFileThatRotsThereIsSentAgain) {
  const FineTuner tuner;
  CheckpointManager checkpoints("/local", tuner.state_with_base(), options());
  tuner.resume(checkpoints);
  for (int64_t step = 1; step <= 4; ++step) {
    if (step == 4)
      memory->flip_byte("/mirror/blobs/" + memory->list("/mirror/blobs").at(0).name, 50'000);
    tuner.train_and_save(checkpoints, step);
    checkpoints.wait();
  }
  checkpoints.finish();
  EXPECT_THAT(warnings.seen, ElementsAre(HasSubstr("uploaded again")));
  const FineTuner other;
  EXPECT_EQ(CheckpointManager("/new", other.state_with_base(), options()).restore(), 4);
  EXPECT_TRUE(other.is_whole_at(4));
}

TEST_F(SlowMirror, UnderAMountPointThatFstabListsAndThatIsBareIsNoNewRun) {
  const auto write = [&](const Path& file, std::string_view text) {
    make_directories(*memory, file.parent_path());
    memory->remove(file);
    write_text(*memory, file, text);
  };
  write("/etc/fstab",
        "# shared\nfs-1:/ /shared\\040runs/ efs _netdev,nofail 0 0\n/x none swap sw 0 0");
  write("/proc/self/mounts", "/dev/root / ext4 rw 0 0\n");
  const auto restore = [&](const char* mirror) {
    return CheckpointManager("/local", {}, {.file_system = disk, .mirror = mirror}).restore();
  };
  EXPECT_THAT([&] { restore("/shared runs/a"); },
              ThrowsMessage<CheckpointError>(HasSubstr("not mounted")));
  EXPECT_EQ(restore("/shared runs too/a"), 0);
  write("/proc/self/mounts", "/dev/root / ext4 rw 0 0\n127.0.0.1:/ /shared\\040runs nfs4 rw 0 0\n");
  EXPECT_EQ(restore("/shared runs/a"), 0);
}

TEST_F(SlowMirror, AFileSystemWithNoRenameIsRefusedByTheFirstStepAsEitherPlace) {
  const auto bucket = std::make_shared<HookedDisk>(disk, [](auto operation, const Path& path) {
    if (operation != "rename" || !path.string().starts_with("/bucket")) return true;
    throw std::system_error(ENOSYS, std::generic_category());
  });
  const auto refused = ThrowsMessage<CheckpointError>(HasSubstr("does not support renaming"));
  EXPECT_THAT([&] { CheckpointManager("/bucket/a", {}, {.file_system = bucket}).step(); }, refused);
  EXPECT_THAT([&] { CheckpointManager("/bucket/b", {}, {.file_system = bucket}).restore(); },
              refused);
  EXPECT_THAT(
      ([&] {
        CheckpointManager("/local", {}, {.file_system = bucket, .mirror = "/bucket/c"}).step();
      }),
      refused);
}

}  // namespace
}  // namespace dlrt::test
