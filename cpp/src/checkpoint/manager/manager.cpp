#include <c10/util/ScopeExit.h>

#include <csignal>

#include "checkpoint/manager/manager_impl.h"
#include "checkpoint/run/default_directory.h"
#include "checkpoint/state/validation.h"
#include "dlrt/checkpoint.h"
#include "support/heartbeat.h"
#include "support/interrupt.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

CheckpointOptions validated(const std::string& directory, const State& state,
                            CheckpointOptions options) {
  if (is_url(directory)) {
    require(
        !options.mirror,
        "{} is a URL, so it is the mirror already. Leave out mirror=, or pass a local directory.",
        directory);
    options.mirror = directory;
  }
  if (!options.mirror) options.mirror = default_mirror(directory);
  validate_state(state);
  const auto at_least = [](std::string_view name, std::optional<int64_t> value, int64_t least) {
    if (value) require(*value >= least, "{} must be at least {}, not {}", name, least, *value);
  };
  at_least("every_steps", options.every_steps, 1);
  at_least("max_steps", options.max_steps, 0);
  at_least("keep_last", options.retention.keep_last, 1);
  at_least("keep_every", options.retention.keep_every, 1);
  at_least("staging_bytes", options.staging_bytes, block_bytes);
  if (auto& best = options.retention.keep_best) {
    at_least("keep_best's k", best->k, 1);
    if (!best->mode) best->mode = mode_for(best->metric);
  }
  if (const auto& seconds = options.every_seconds) {
    require(*seconds > 0, "every_seconds must be above 0, not {}", *seconds);
  }
  if (const auto& seconds = options.continuous_seconds)
    require(*seconds > 0, "continuous_seconds must be above 0, not {}", *seconds);
  require(options.mirror_timeout >= 0, "mirror_timeout must be at least 0, not {}",
          options.mirror_timeout);
  return options;
}

using Activity = RunObserver::Activity;

/// The weights of the state's models, in the order of their names, which is the one Python takes.
std::function<NamedTensors()> weights_of(State models) {
  std::erase_if(models,
                [](const auto& entry) { return entry.second->role() != Stateful::Role::Model; });
  std::ranges::sort(models, {}, &State::value_type::first);
  return [models] {
    NamedTensors weights;
    for (const auto& [prefix, model] : models) {
      const Value tree = model->state_dict();
      for (const auto& [key, value] : tree.as<Value::Dict>()) {
        if (const auto* tensor = value.get_if<at::Tensor>())
          weights.emplace_back(prefix + "." + key.as<std::string>(), *tensor);
      }
    }
    return weights;
  };
}

decltype(Registration::tensors_of_rows) tensors_of_rows_in(const State& state) {
  std::vector<std::weak_ptr<Stateful>> objects;
  for (const auto& [name, object] : state) {
    if (object->role() > Stateful::Role::Optimizer) objects.push_back(object);
  }
  return [objects](int64_t rows) {
    std::vector<const void*> addresses;
    for (const auto& each : objects) {
      const std::shared_ptr<Stateful> object = each.lock();
      if (!object) continue;
      rewrite(object->script_state().value_or(Value()), "",
              [&](const std::string&, const Value& node) {
                const auto* tensor = node.get_if<at::Tensor>();
                if (tensor != nullptr && tensor->has_storage() && tensor->dim() > 0 &&
                    tensor->size(0) == rows)
                  addresses.push_back(tensor->const_data_ptr());
                return std::nullopt;
              });
    }
    return addresses;
  };
}

}  // namespace

class CheckpointManager::Impl : public ManagerImpl {
 public:
  using ManagerImpl::ManagerImpl;

  /// Holds the lock for one call, and has the call's time counted.
  class Turn {
   public:
    explicit Turn(Impl& manager, Activity activity = Activity::Checkpointing)
        : lock_(manager.mutex_),
          observer_(manager.observer()),
          afterwards(observer_.turn_to(activity)) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { observer_.turn_to(afterwards); }

   private:
    heartbeat::LongWork long_work_;
    std::scoped_lock<std::recursive_mutex> lock_;
    RunObserver& observer_;

   public:
    Activity afterwards;
  };

  /// What the state's objects call in place of `CheckpointManager::fence`.
  const std::function<void()> fence_for_members = [this] {
    const Turn turn(*this);
    fence();
  };
  const std::function<void(const void*, EpochEvent)> epoch_for_members = [this](const void* loader,
                                                                                EpochEvent event) {
    // A loader that is read ahead on another thread says nothing of where the script is.
    if (!saver().is_training_thread()) return;
    const Turn turn(*this);
    note_epoch(loader, event);
  };

  /// For the script's own work inside a call, which may wait for threads that call too.
  void without_lock(const std::function<void()>& work) {
    mutex_.unlock();
    const auto relock = c10::make_scope_exit([&] { mutex_.lock(); });
    work();
  }

 private:
  std::recursive_mutex mutex_;
};

CheckpointManager::CheckpointManager(const std::filesystem::path& directory, const State& state,
                                     const CheckpointOptions& options)
    : impl_(std::make_shared<Impl>(is_url(directory) ? directory_for_url(directory) : directory,
                                   state, validated(directory, state, options))) {
  heartbeat::paused();
  const auto member = [&]<class T>(const T& function) {
    return std::shared_ptr<const T>(impl_, &function);
  };
  const Registration registration{weights_of(state), member(impl_->fence_for_members),
                                  member(impl_->epoch_for_members), tensors_of_rows_in(state)};
  for (const auto& [name, object] : state) object->join(registration);
}

CheckpointManager::~CheckpointManager() {
  try {
    close(false);
  } catch (const Interrupted&) {
    static_cast<void>(raise(SIGINT));  // For Python to act on once this returns.
  } catch (const std::exception& error) {
    send_warning(error.what());
  }
}

int64_t CheckpointManager::restore(const RestoreOptions& options) {
  const Impl::Turn turn(*impl_, Activity::Restoring);
  return impl_->restore(options);
}

std::filesystem::path CheckpointManager::directory() const {
  return impl_->directory();
}

std::optional<std::string> CheckpointManager::mirror() const {
  return impl_->mirror();
}

std::optional<std::string> CheckpointManager::run_id() const {
  const std::string id = impl_->claim().run_id();
  return id.empty() ? std::nullopt : std::optional(id);
}

void CheckpointManager::every(int64_t steps, std::function<void(const SaveHandle&)> callback) {
  require(callback != nullptr, "every() needs a function to call");
  const Impl::Turn turn(*impl_);
  impl_->evaluation().every(
      steps, [manager = std::weak_ptr(impl_), callback = std::move(callback)](const auto& pending) {
        manager.lock()->without_lock([&] { callback(SaveHandle(manager, pending)); });
      });
}

void CheckpointManager::keep_weights() {
  const Impl::Turn turn(*impl_);
  impl_->keep_weights();
}

void CheckpointManager::step() {
  const Impl::Turn turn(*impl_);
  impl_->step();
}

int64_t CheckpointManager::current_step() const {
  return impl_->steps().current();
}

bool CheckpointManager::done() const {
  return impl_->steps().done();
}

SaveHandle CheckpointManager::save(std::optional<int64_t> step) {
  const Impl::Turn turn(*impl_);
  return {impl_, impl_->save(step)};
}

void CheckpointManager::fence() {
  impl_->fence_for_members();
}

SaveHandle CheckpointManager::begin_evaluating() {
  Impl::Turn turn(*impl_);
  SaveHandle saved(impl_, impl_->evaluation().begin());
  turn.afterwards = Activity::Evaluating;
  return saved;
}

void CheckpointManager::end_evaluating(bool finished) {
  Impl::Turn turn(*impl_, Activity::Evaluating);
  turn.afterwards = Activity::Training;
  impl_->evaluation().end(finished);
}

void CheckpointManager::poll() {
  const Impl::Turn turn(*impl_);
  impl_->evaluation().poll();
}

void CheckpointManager::wait() {
  const Impl::Turn turn(*impl_);
  impl_->wait();
}

std::vector<int64_t> CheckpointManager::steps() const {
  return impl_->saved_steps();
}

void CheckpointManager::close(bool finished) {
  const Impl::Turn turn(*impl_);
  impl_->close(finished);
}

std::filesystem::path SaveHandle::path() const {
  return pending_->directory / pending_->attempt().id.name();
}

void SaveHandle::wait() const {
  const auto manager = manager_.lock();
  const auto in_turn = [&](const auto& work) {
    if (!manager) return;
    const CheckpointManager::Impl::Turn turn(*manager);
    work();
  };
  in_turn([&] { manager->saver().rely_on(pending_.get()); });
  pending_->attempt().outcome.wait();
  in_turn([&] { manager->saver().retake_if_torn(); });
  const Attempt attempt = pending_->attempt();
  attempt.outcome.wait();
  in_turn([&] {
    manager->saver().check_outcome(attempt);
    manager->loader().complete_local_copy(attempt.id);
  });
  if (attempt.outcome.get() != SaveOutcome::Committed) fail_as_torn(attempt.id.step);
}

void SaveHandle::record(const Metrics& metrics) const {
  const auto manager = manager_.lock();
  if (!manager)
    fail<CheckpointError>(
        "cannot record metrics, because the CheckpointManager has been deleted. Keep a reference "
        "to it.");
  const CheckpointManager::Impl::Turn turn(*manager);
  manager->saver().record(*pending_, metrics);
}

}  // namespace dlrt
