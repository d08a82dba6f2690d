#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <barrier>
#include <future>

#include "checkpoint/format/shard.h"
#include "device_checkpoint.h"
#include "helpers/hooked_disk.h"
#include "helpers/memory_kv_store.h"
#include "support/fingerprint.h"

namespace dlrt::test {
namespace {

/// With room on the device for a copy of the state, and without.
class EitherWay : public DeviceCheckpoint, public ::testing::WithParamInterface<bool> {
 public:
  EitherWay() { has_room = GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(Room, EitherWay, ::testing::Bool());

TEST_P(EitherWay, HoldsTheSavedStepWhenCopiesAreLate) {
  CheckpointManager checkpoints(directory.path, trainer.state());
  for (const int64_t step : {5, 10}) {
    trainer.train(checkpoints, step);
    stand_in_delay_copies(slow);
    const SaveHandle saved = checkpoints.save(step);
    for (const int64_t later : {1, 2, 3}) trainer.train(checkpoints, step + later);
    saved.wait();
    EXPECT_TRUE(restores_wholly_to(step));
  }
  EXPECT_THAT(warnings.seen, IsEmpty());
}

TEST_P(EitherWay, RanksWithNothingToWriteStillCompareWhatTheyHave) {
  on_ranks(2, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
    const Trainer own{c10::Device(device.type(), static_cast<c10::DeviceIndex>(rank))};
    const c10::DeviceGuard guard(own.device);
    CheckpointManager checkpoints(directory.path, own.state(), {.job = job});
    if (rank == 1) delay_compute(5 * slow);
    own.train(checkpoints, 5);
    checkpoints.save(5).wait();
  });
  EXPECT_THAT(warnings.seen, IsEmpty());
  EXPECT_TRUE(restores_wholly_to(5));
}

TEST_P(EitherWay, SharesOfReplicatedRowsAreRestoredAsShardsOfColumns) {
  const at::Tensor whole = at::arange(90 * 200, at::kDouble).view({90, 200});
  for (const bool saving : {true, false}) {
    on_ranks(2, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
      const at::Tensor columns = whole.narrow(1, 100 * rank, 100).contiguous();
      const at::Tensor local = (saving ? whole : columns.mul(0)).to(device);
      const Shard shard{.shape = {90, 200}, .offset = {0, 100 * rank}};
      const auto holder =
          std::make_shared<Holder>(saving ? local : shard.holding(local), Stateful::Role::InPlace);
      CheckpointManager checkpoints(directory.path, {{"x", holder}}, {.job = job});
      stand_in_delay_copies(slow);
      saving ? checkpoints.save(1).wait() : void(checkpoints.restore());
      checkpoints.close();
      EXPECT_TRUE(local.cpu().equal(saving ? whole : columns));
    });
  }
}

TEST_P(EitherWay, HoldsTheSavedStepWhenTheStepIsLate) {
  CheckpointManager checkpoints(directory.path, trainer.state());
  checkpoints.save(0).wait();
  delay_compute(slow);
  trainer.train(checkpoints, 5);
  checkpoints.save(5).wait();
  EXPECT_TRUE(restores_wholly_to(5));
}

TEST_P(EitherWay, TheHostGoesOnWhileTheCopiesAreHeld) {
  for (const Overlap overlap : {Overlap::Optimizer, Overlap::None}) {
    CheckpointManager checkpoints(directory.path, trainer.state(), {.overlap = overlap});
    checkpoints.restore();
    trainer.train(checkpoints, 5);
    reset();
    stand_in_hold_copies(true);
    checkpoints.save(5);
    trainer.train(checkpoints, 6);
    checkpoints.step();
    EXPECT_GE(stand_in_pending_copies(), 2);
    EXPECT_EQ(stand_in_host_waits(), 0);
    stand_in_hold_copies(false);
    checkpoints.wait();
    EXPECT_TRUE(restores_wholly_to(5));
  }
}

TEST_F(DeviceCheckpoint, TheNextStepRunsBesideTheCopyOfTheOptimizer) {
  CheckpointManager checkpoints(directory.path, {trainer.state().back()});
  checkpoints.fence();
  stand_in_delay_copies(5 * slow);
  checkpoints.save(0);
  for (int i = 0; i < 100; ++i) checkpoints.step();
  while (stand_in_pending_copies() < 2) std::this_thread::yield();
  current_stream(device).synchronize();
  EXPECT_EQ(stand_in_pending_copies(), 1);  // The other was that of its fingerprint.
}

TEST_F(DeviceCheckpoint, AFenceFromAnotherThreadGuardsTheTrainersOwnStream) {
  at::accelerator::synchronizeDevice(0);
  const c10::StreamGuard own(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device));
  CheckpointManager checkpoints(directory.path, trainer.state());
  trainer.train(checkpoints, 5);
  stand_in_delay_copies(slow);
  checkpoints.save(5);
  std::thread([&] { checkpoints.fence(); }).join();
  trainer.train(checkpoints, 6);
  checkpoints.wait();
  EXPECT_TRUE(restores_wholly_to(5));
}

/// Writes as `.data` or a graph's replay does, with no word to a hook or a version counter.
void change_unseen(const at::Tensor& tensor) {
  static_cast<float*>(tensor.data_ptr())[tensor.numel() - 1] = -1;
}

TEST_F(DeviceCheckpoint, IsRetakenByAllRanksIfTheOptimizerChangesUnseenOnOne) {
  for (const int size : {1, 2}) {
    const Path run = directory.path / std::to_string(size);
    std::barrier together(size);
    on_ranks(size, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
      const Trainer own{c10::Device(device.type(), static_cast<c10::DeviceIndex>(rank))};
      const c10::DeviceGuard guard(own.device);
      CheckpointManager checkpoints(run, {own.state().back()}, {.job = size > 1 ? job : nullptr});
      own.train(checkpoints, 1);
      together.arrive_and_wait();
      stand_in_hold_copies(true);
      checkpoints.save(1);
      if (rank == 0) change_unseen(own.moment);
      together.arrive_and_wait();
      stand_in_hold_copies(false);
      own.train(checkpoints, 2);
      checkpoints.step();
      checkpoints.finish();
      EXPECT_THAT(checkpoints.steps(), ElementsAre(2));
    });
    const Value saved = read_checkpoint(run).at("state").at("optimizer").at("state").at("weight");
    EXPECT_TRUE(saved.at("exp_avg").as<at::Tensor>().eq(2).all().is_nonzero());
  }
  EXPECT_THAT(warnings.seen, ::testing::Each(HasSubstr("save is retried")));
  EXPECT_EQ(warnings.seen.size(), 3);
}

TEST_F(DeviceCheckpoint, AFingerprintIsSentOnceItHasBeenComputed) {
  const std::vector there{at::rand({1024}, device)};
  const std::vector here{there[0].cpu()};
  stand_in_delay_results(10);
  EXPECT_EQ(Fingerprints(there).get(), Fingerprints(here).get());
}

TEST_F(DeviceCheckpoint, TheDeviceAndTheHostAgreeOnAFingerprint) {
  const at::Tensor plain = at::rand({5, 3, 700});
  const auto views = [](const at::Tensor& t) {
    return std::vector{t,
                       t.transpose(0, 2),
                       t.view(-1).narrow(0, 1, 2048),
                       t.view(-1).narrow(0, 0, 1024),
                       t.to(c10::kBFloat16).select(0, 1).select(0, 1).narrow(0, 1, 3),
                       t.gt(0.5),
                       t.select(0, 0).select(0, 0).select(0, 3)};
  };
  const at::Tensor there = plain.to(device);
  stand_in_delay_copies(slow);
  EXPECT_EQ(Fingerprints(views(there)).get(), Fingerprints(views(plain)).get());
}

TEST_P(EitherWay, StreamsThroughOneSlabInBothDirections) {
  CheckpointManager checkpoints(directory.path, trainer.state(), {.staging_bytes = 4096});
  trainer.train(checkpoints, 5);
  stand_in_delay_copies(3);
  checkpoints.save(5);
  trainer.train(checkpoints, 6);
  EXPECT_EQ(checkpoints.restore(), 5);
  EXPECT_TRUE(trainer.is_wholly_at(5));
}

TEST_P(EitherWay, AFailedSavesLateCopiesDoNotReachTheNext) {
  std::atomic<bool> full = true;
  const auto disk = std::make_shared<HookedDisk>(local_file_system(), [&](auto what, const Path&) {
    if (what == "reserve" && full) throw std::system_error(ENOSPC, std::generic_category());
    return true;
  });
  const auto held = std::make_shared<Holder>(at::full({4000}, 1.0, device));
  CheckpointManager checkpoints(directory.path, {{"x", held}}, {.file_system = disk});
  stand_in_delay_copies(slow);
  EXPECT_THROW(checkpoints.save(1).wait(), CheckpointError);
  EXPECT_EQ(stand_in_pending_copies(), 0);
  full = false;
  held->value = at::full({4000}, 2.0);
  checkpoints.save(2).wait();
  const Value saved = read_checkpoint(directory.path).at("state").at("x");
  EXPECT_TRUE(saved.as<at::Tensor>().equal(held->value.as<at::Tensor>()));
}

TEST_F(DeviceCheckpoint, GoesOnUnpinnedWithOneWarning) {
  stand_in_limit_pinning(2);
  CheckpointManager checkpoints(directory.path, trainer.state(), {.staging_bytes = 64 * 1024});
  stand_in_delay_copies(3);
  for (const int64_t step : {1, 2}) {
    trainer.train(checkpoints, step);
    checkpoints.save(step);
  }
  trainer.train(checkpoints, 3);
  checkpoints.wait();
  EXPECT_THAT(warnings.seen, ElementsAre(AllOf(HasSubstr("cannot pin 8192 more bytes"),
                                               HasSubstr("out of memory"))));
  EXPECT_TRUE(restores_wholly_to(2));
}

TEST_F(DeviceCheckpoint, ChangesToPinnedMemoryWhenTheStateMovesToTheDevice) {
  const auto held = std::make_shared<Holder>(at::zeros({100}));
  CheckpointManager checkpoints(directory.path, {{"x", held}});
  checkpoints.save(1);
  held->value = trainer.weight;
  checkpoints.save(2).wait();
  EXPECT_EQ(stand_in_host_waits(), 0);
}

TEST_F(DeviceCheckpoint, ARestoreUsesPinnedMemoryAndNoSecondCopyOnTheDevice) {
  CheckpointManager checkpoints(directory.path, trainer.state());
  trainer.train(checkpoints, 5);
  checkpoints.save(5).wait();
  trainer.train(checkpoints, 6);
  reset();
  stand_in_delay_copies(slow);
  EXPECT_LT(peak_growth([&] { checkpoints.restore(); }), trainer.weight.nbytes());
  EXPECT_EQ(stand_in_host_waits(), 0);
  EXPECT_EQ(stand_in_pending_copies(), 0);
  EXPECT_TRUE(trainer.is_wholly_at(5));
}

/// Calls a function with the state that it is given.
struct Listener final : Stateful {
  explicit Listener(Value initial) : value(std::move(initial)) {}
  Value state_dict() const override { return value; }
  void load_state_dict(const Value& state) override { on_load(state); }

  Value value;
  std::function<void(const Value&)> on_load;
};

TEST_F(DeviceCheckpoint, AnObjectIsGivenWholeTensorsOnTheDevice) {
  const auto listener = std::make_shared<Listener>(at::full({77777}, 4.0, device));
  const auto in_place =
      std::make_shared<Holder>(at::zeros({20000}, device), Stateful::Role::InPlace);
  CheckpointManager checkpoints(directory.path, {{"new", listener}, {"old", in_place}});
  checkpoints.save(1).wait();
  bool whole = false;
  listener->on_load = [&](const Value& state) {
    const auto& tensor = state.as<at::Tensor>();
    whole = tensor.device() == device && tensor.eq(4).all().is_nonzero();
  };

  stand_in_delay_copies(slow);
  // With no random state to read, the only slab is one that is held, and so not waited for.
  checkpoints.restore({.only = std::vector<std::string>{"new", "old"}});
  EXPECT_TRUE(whole) << "with late copies";

  reset();
  delay_compute(10 * slow);
  at::full({77777}, 9.0, device);  // Freed at once, and its memory is the next to be used.
  checkpoints.restore();
  EXPECT_TRUE(whole) << "with late computation";
}

TEST_F(DeviceCheckpoint, ARestoreOverwritesWorkThatWasStillUnderWay) {
  const auto listener = std::make_shared<Listener>(0);
  listener->on_load = [&](const Value&) {
    delay_compute(slow);
    trainer.weight.fill_(9);
  };
  State state = trainer.state();
  state.emplace_back("listener", listener);
  save(state);
  CheckpointManager(directory.path, state).restore();
  EXPECT_TRUE(trainer.is_wholly_at(0));
}

TEST_P(EitherWay, KeepsAnyStridesOnEitherOfTwoDevices) {
  const at::Tensor plain = at::arange(6000.0).view({10, 6, 10, 10});
  const auto views = [](const at::Tensor& t) {
    return Value::List{t.contiguous(c10::MemoryFormat::ChannelsLast), t.transpose(0, 1),
                       t.slice(1, 1, 5, 2),
                       t.to(c10::kComplexFloat).mul(c10::complex<double>(1, 2)).conj()};
  };
  const c10::Device second(device.type(), 1);
  const Value state = Value::List{views(plain.to(device)), views(plain.to(second))};
  stand_in_delay_copies(1);
  CheckpointManager(directory.path, {{"x", std::make_shared<Holder>(state)}},
                    {.staging_bytes = 128 * 1024})
      .save(1);
  const Value saved = read_checkpoint(directory.path).at("state").at("x");
  for (const Value& list : saved.as<Value::List>()) {
    for (size_t i = 0; i < 4; ++i) {
      EXPECT_TRUE(
          list.as<Value::List>()[i].as<at::Tensor>().equal(views(plain)[i].as<at::Tensor>()))
          << i;
    }
  }
}

TEST_F(DeviceCheckpoint, APollKeepsTheHostWithinTwoBatchesOfItsDevice) {
  on_ranks(2, [&](int rank, const std::shared_ptr<ControlPlane>& job) {
    CheckpointManager checkpoints(directory.path, trainer.state(), {.job = job});
    checkpoints.begin_evaluating();
    if (rank == 0) {
      delay_compute(5 * slow);
      const Marker first_batch = mark_current_streams();
      for (int batch = 0; batch < 3; ++batch) checkpoints.poll();
      EXPECT_TRUE(first_batch.passed());
    }
    checkpoints.end_evaluating();
  });
}

TEST_F(DeviceCheckpoint, TheDevicesRandomStateIsSavedAndShieldedFromAnEvaluation) {
  CheckpointManager checkpoints(directory.path, trainer.state());
  checkpoints.begin_evaluating();
  const at::Tensor first = at::rand({8}, device);
  EXPECT_FALSE(at::rand({8}, device).equal(first));
  checkpoints.end_evaluating();
  EXPECT_TRUE(at::rand({8}, device).equal(first));
  checkpoints.restore();
  EXPECT_TRUE(at::rand({8}, device).equal(first));
}

}  // namespace
}  // namespace dlrt::test
