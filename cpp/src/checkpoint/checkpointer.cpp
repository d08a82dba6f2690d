#include "dlrt/checkpointer.h"

#include <c10/util/ScopeExit.h>

#include "checkpoint/format/environment.h"
#include "checkpoint/load/state_loader.h"
#include "checkpoint/restore/location.h"
#include "checkpoint/save/commit_protocol.h"
#include "checkpoint/save/standalone_directory.h"
#include "checkpoint/state/random_state.h"
#include "checkpoint/state/validation.h"
#include "storage/scratch.h"
#include "support/heartbeat.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// A save that the caller waits for needs no copy of the whole state.
constexpr size_t streaming_bytes = size_t{256} << 20;

}  // namespace

class Checkpointer::Impl {
 public:
  explicit Impl(CheckpointerOptions options)
      : disk_(options.file_system ? std::move(options.file_system) : local_file_system()),
        ranks_(options.job),
        random_(std::move(options.generators)) {}

  void begin_save(const State& state, const Path& given, bool is_awaited) {
    require(!given.empty() && !is_url(given),
            "cannot save to \"{}\". Give a local path; a CheckpointManager's mirror takes URLs.",
            given.string());
    require_no_capture("A save");
    wait();
    const Path named = explained(given, [&] { return absolute_directory(given).string(); });
    const Path path = absolute_directory(
        explained(given, [&] { return std::filesystem::weakly_canonical(named).string(); }));
    const size_t most = default_staging_bytes();
    const size_t budget = is_awaited ? std::min(most, streaming_bytes) : most;

    // No rank starts if any cannot, or is given another path.
    Layout layout;
    const auto prepare = [&] {
      validate_state(state);
      const ScriptStart start(state);
      require_restorable(state);
      layout =
          lay_out(state, random_.state_dict(), {}, Overlap::None, ranks_.rank(), ranks_.size());
      return "";
    };
    const std::string name =
        ranks_.combine("a save to " + named.string(), prepare, [&](const auto&) {
          return explained(path, [&] { return StandaloneDirectory(*disk_, path).begin(); });
        });
    layout.manifest.environment = current_environment(ranks_.size());
    const auto save = std::make_shared<InFlight>(budget, std::move(layout));
    in_flight_ = save;
    queue_.add([this, path, name, save] { write(save->snapshot, path, name); });
    save->snapshot.copy();
    save->snapshot.fence();
  }

  void wait() {
    queue_.drain();
    queue_.throw_failure();
  }
  bool done() { return queue_.idle(); }

  void give_up_if_stuck() const {
    if (const auto save = in_flight_.lock()) abandon_if_stuck(save->snapshot, save->staging);
  }

  void restore(const State& state, const std::string& where, const RestoreStateOptions& options) {
    validate_state(state);
    wait();
    // Each rank downloads what it needs for itself.
    const std::unique_ptr<TemporaryDirectory> cache =
        is_url(where) ? std::make_unique<TemporaryDirectory>() : nullptr;
    Location location(where, disk_, cache ? cache->path / scratch_name() : Path(), ranks_,
                      {.keeper = ranks_.rank(), .count = static_cast<size_t>(ranks_.size())});
    Staging staging(default_staging_bytes());
    ScriptStart start(state);
    std::unique_ptr<StateLoader> loader;
    location.load({}, [&](CheckpointReader& checkpoint) {
      loader.reset();  // It may hold all the staging memory.
      loader = std::make_unique<StateLoader>(checkpoint, ranks_, state,
                                             options.random_state ? &random_ : nullptr, start,
                                             Matching{options.strict}, staging);
    });
    // No rank goes on to replace it while another still reads.
    ranks_.each("the end of a restore", [&] { loader->apply(); });
  }

 private:
  struct InFlight {
    InFlight(size_t budget, Layout layout)
        : staging(budget), snapshot(std::move(layout), staging, nullptr) {}

    Staging staging;
    Snapshot snapshot;
  };

  template <class Work>
  static std::string explained(const Path& path, const Work& work) {
    try {
      return work();
    } catch (const std::system_error& error) {
      fail<CheckpointError>(
          "cannot save to {}: {}\n  A failed save never leaves a part of a checkpoint there.",
          path.string(), error.what());
    }
  }

  void write(Snapshot& snapshot, const Path& path, const std::string& name) {
    const StandaloneDirectory target(*disk_, path);
    const auto begin = [&] {
      ranks_.await(path.parent_path(), [&] {
        return std::ranges::count(disk_->list(path.parent_path()), name, &DirectoryEntry::name) > 0;
      });
      return path.parent_path() / name;
    };
    // A commit that fails may leave either checkpoint beside the path, so neither is deleted then.
    bool is_in_doubt = false;
    const auto commit = [&](const Manifest&) {
      is_in_doubt = true;
      target.commit(name);
      is_in_doubt = false;
    };
    const auto sweep = c10::make_scope_exit([&] {
      try {
        if (ranks_.leads() && !is_in_doubt) target.sweep();
      } catch (const std::system_error& error) {
        send_warning(std::string("cannot delete ") + error.what());
      }
    });
    try {
      DedupIndex none(*disk_, /*enabled=*/false);
      explained(path, [&] {
        const SaveResult result =
            write_checkpoint(*disk_, ranks_, snapshot, none, {.begin = begin, .commit = commit});
        if (result.outcome != SaveOutcome::Committed)
          fail<CheckpointError>("the save to {} was cancelled before it was complete",
                                path.string());
        return "";
      });
    } catch (...) {
      snapshot.abandon(std::current_exception());  // The caller may be waiting for a free slab.
      throw;
    }
  }

  const std::shared_ptr<FileSystem> disk_;
  RankGroup ranks_;
  RandomState random_;
  std::weak_ptr<InFlight> in_flight_;
  WorkQueue queue_{"dlrt-save"};
};

Checkpointer::Checkpointer(CheckpointerOptions options)
    : impl_(std::make_unique<Impl>(std::move(options))) {}

Checkpointer::~Checkpointer() {
  close();
}

void Checkpointer::save(const State& state, const std::filesystem::path& path) {
  const heartbeat::LongWork saving;
  impl_->begin_save(state, path, /*is_awaited=*/true);
  impl_->wait();
}

void Checkpointer::async_save(const State& state, const std::filesystem::path& path) {
  const heartbeat::LongWork saving;
  impl_->begin_save(state, path, /*is_awaited=*/false);
}

void Checkpointer::wait() {
  const heartbeat::LongWork saving;
  impl_->wait();
}

bool Checkpointer::done() const {
  return impl_->done();
}

bool Checkpointer::close() {
  try {
    impl_->give_up_if_stuck();
    impl_->wait();
    return true;
  } catch (const std::exception& error) {
    send_warning(error.what());
    return false;
  }
}

void Checkpointer::restore(const State& state, const std::string& location,
                           const RestoreStateOptions& options) {
  const heartbeat::LongWork restoring;
  impl_->restore(state, location, options);
}

}  // namespace dlrt
