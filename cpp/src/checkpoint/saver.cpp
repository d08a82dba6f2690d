#include "checkpoint/saver.h"

#include "checkpoint/environment.h"
#include "distributed/meeting.h"
#include "support/report.h"

namespace dlrt {

Saver::Saver(const Path& directory, State objects, const CheckpointOptions& options)
    : state(std::move(objects)),
      ranks(options.job),
      random(options.generators),
      run(options.file_system ? options.file_system : local_file_system(), directory),
      staging(options.staging_bytes ? static_cast<size_t>(*options.staging_bytes)
                                    : default_staging_bytes()),
      committer(run, ranks, options.retention),
      overlap_(options.overlap) {
  // Refuses what cannot be stored now, not at the first save.
  lay_out(state, {}, Overlap::None, ranks.rank(), ranks.size());
}

void Saver::claim(int64_t step, bool may_follow) {
  if (claimed()) return;
  committer.drain();
  const Fields claim = unpack(ranks.decide(fmt::format("the first step after {}", step), [&] {
    if (!may_follow && !run.list().empty()) {
      fail<CheckpointError>(
          "{} already holds checkpoints. Call restore() to go on from them, or choose another "
          "directory to start afresh.",
          run.path().string());
    }
    try {
      const int64_t generation = run.claim();
      if (!ranks.several()) return packed(generation);
      const std::string token = random_token();
      run.sign_claim(token);
      return packed(generation, token);
    } catch (const std::system_error& error) {
      fail<CheckpointError>("cannot write checkpoints: {}. Choose a writable directory.",
                            error.what());
    }
  }));
  const int64_t generation = std::stoll(claim.at(0));
  ranks.each("the first step", [&] {
    ranks.await(run.path(), [&] { return run.shows_claim(generation, claim.at(1)); });
  });
  generation_ = generation;
  if (ranks.leads()) {
    committer.set_status("running", step);
  } else {
    run.follow(generation);
  }
}

bool Saver::dropped_last() const {
  try {
    return latest_ && !latest_->attempt().committed.get();
  } catch (const CheckpointError&) {
    return false;
  }
}

std::shared_ptr<Ticket> Saver::save(int64_t step, bool may_overlap) {
  fence();
  Layout layout = lay_out(state, random.state_dict(), may_overlap ? overlap_ : Overlap::None,
                          ranks.rank(), ranks.size());
  layout.manifest.step = step;
  layout.manifest.environment = current_environment(ranks.size());
  copying_ = std::make_shared<Snapshot>(std::move(layout), staging);

  const Attempt attempt = committer.save({step, generation_, ++sequence_}, copying_);
  latest_ = std::make_shared<Ticket>();
  latest_->directory = run.path();
  latest_->step = step;
  latest_->set_attempt(attempt);
  if (const auto spoiled = std::exchange(spoiled_, nullptr)) spoiled->set_attempt(attempt);
  copying_->copy();
  fence(false);
  return latest_;
}

void Saver::end_copy(bool wait) {
  if (!wait && !copying_->copied()) return;
  const std::shared_ptr<Snapshot> snapshot = std::exchange(copying_, nullptr);
  snapshot->fence();
  if (snapshot->intact()) return;
  spoiled_ = latest_;
  overlap_ = Overlap::None;
  warn(
      "the optimizer's state changed outside its step() while step {} was being saved. That save "
      "is retaken, and later ones will not overlap. To expect this, pass overlap=\"none\".",
      spoiled_->attempt().id.step);
}

}  // namespace dlrt
