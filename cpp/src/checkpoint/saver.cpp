#include "checkpoint/saver.h"

#include "checkpoint/environment.h"
#include "support/report.h"

namespace dlrt {

Saver::Saver(const Path& directory, State objects, const CheckpointOptions& options)
    : state(std::move(objects)),
      random(options.generators),
      run(options.file_system ? options.file_system : local_file_system(), directory),
      staging(options.staging_bytes ? static_cast<size_t>(*options.staging_bytes)
                                    : default_staging_bytes()),
      committer(run, options.retention),
      overlap_(options.overlap) {
  lay_out(state, {}, Overlap::None);  // Refuses what cannot be stored now, not at the first save.
}

void Saver::claim(int64_t step) {
  if (claimed()) return;
  committer.drain();
  try {
    generation_ = run.claim();
  } catch (const std::system_error& error) {
    fail<CheckpointError>("cannot write checkpoints: {}. Choose a writable directory.",
                          error.what());
  }
  committer.set_status("running", step);
}

std::shared_ptr<Ticket> Saver::save(int64_t step, bool may_overlap) {
  fence();
  Layout layout = lay_out(state, random.state_dict(), may_overlap ? overlap_ : Overlap::None);
  layout.manifest.step = step;
  layout.manifest.environment = current_environment();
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
