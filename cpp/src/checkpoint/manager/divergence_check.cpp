#include "checkpoint/manager/divergence_check.h"

#include "support/report.h"

namespace dlrt {

void DivergenceCheck::update() {
  if (auto names = committer_.take_nonfinite()) nonfinite_ = *std::move(names);
}

void DivergenceCheck::note_restore(const Restored& restored) {
  after_rollback_.reset();
  (restored.found.is_rollback ? after_rollback_.emplace() : nonfinite_) = restored.nonfinite;
}

void DivergenceCheck::note_step() {
  update();
  if (after_rollback_) nonfinite_ = *std::move(after_rollback_);
  after_rollback_.reset();
}

void DivergenceCheck::check(bool checks_live_weights) {
  const std::string weight = first_trainable(state_, nonfinite_, checks_live_weights);
  if (weight.empty()) return nonfinite_.clear();
  saver_.drain();
  const std::vector<Entry> entries = run_.entries();
  const auto finite = std::ranges::find_if(entries, [](const Entry& entry) {
    return entry.description && entry.description->finite && entry.is_resume_point() &&
           !entry.abandoned;
  });
  fail<CheckpointError>(
      "{} holds NaN or infinity, so this run cannot continue. Check the data and the learning "
      "rate, and {}.",
      weight,
      finite != entries.end()
          ? fmt::format("go back to the last finite checkpoint with restore(step={})",
                        finite->id.step)
          : fmt::format("start afresh, unless `dlrt ls {}` shows a finite checkpoint in a mirror",
                        run_.path().string()));
}

}  // namespace dlrt
