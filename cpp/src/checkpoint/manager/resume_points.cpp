#include "checkpoint/manager/resume_points.h"

#include "support/report.h"

namespace dlrt {
namespace {

using NoteStatus = ResumeNote::Status;
using Places = std::set<std::string>;

constexpr int most_misses = 3;

Places places_of(const Edits& edits) {
  Places places;
  for (const Edit& edit : edits) places.insert(edit.place());
  return places;
}

bool lies_in(const Places& places, const Edit& edit) {
  for (size_t length = 0; length <= edit.path.size(); ++length) {
    if (places.contains(edit.place(length))) return true;
  }
  return false;
}

void append(Edits& edits, Edits more) {
  std::ranges::move(more, std::back_inserter(edits));
}

}  // namespace

ResumePoints::ResumePoints(RunResources& shared, WeightGuard& weights)
    : state_(shared.state),
      ranks_(shared.ranks),
      random_(shared.random),
      start_(shared.start),
      committer_(shared.committer),
      weights_(weights),
      follows_script_(!shared.resumes_in_place),
      at_start_(shared.state) {}

void ResumePoints::restart(const Restored& restored) {
  open_.reset();
  at_entry_.reset();
  epoch_end_.reset();
  owed_.reset();
  uncounted_updates_ = 0;
  has_moved_ = wants_save_ = false;
  has_resume_point_ = restored.found.id.has_value();
  const Habits& before = restored.found.inheritance.habits;
  habits_ = {habits_.changes_after_step || before.changes_after_step,
             habits_.evaluates_after_step || before.evaluates_after_step};

  const ResumeNote& note = restored.found.note;
  const bool has_note = restored.is_whole && !note.says_nothing();
  if (has_note) apply_edits(state_, note.at_restore);
  start_.apply_settings(ranks_.leads());
  if (has_note) {
    owed_ = Owed{note, ScriptState(state_, ScriptState::Scope::All)};
    apply_edits(state_, note.unless_evaluated);
  }
  if (!at_start_) return;
  at_start_.emplace(state_);
  leading_.reset();
}

ScriptState::Changes ResumePoints::changes_since(const ScriptState& before,
                                                 ScriptState::Scope scope) const {
  return before.changes_to(ScriptState(state_, scope), ranks_.several());
}

ResumePoints::LazyChanges ResumePoints::changes_since_start(const ScriptState& start) const {
  return {start, ScriptState(state_), ranks_.several()};
}

const ScriptState::Changes& ResumePoints::LazyChanges::get() const {
  if (!changes) changes = from.changes_to(to, has_peers);
  return *changes;
}

void ResumePoints::pay(const Owed& owed) const {
  const ResumeNote& note = owed.note;
  if (note.by_default.empty() && note.at_update.empty()) return;
  // Such as a learning rate that the script sets itself, and may now set by a new schedule.
  const ScriptState now(state_);
  const Places changed = places_of(owed.restored.changes_to(now, ranks_.several()).edits);
  Edits edits;
  Edits scripts_own;
  for (const Edit& edit : note.by_default)
    (lies_in(changed, edit) ? scripts_own : edits).push_back(edit);
  append(edits, note.at_update);
  if (!start_.has_new_settings()) return apply_edits(state_, edits);
  // The note's values come of the old settings.
  start_.undo_settings();
  apply_edits(state_, edits);
  start_.apply_settings(/*says=*/false);
  apply_edits(state_, now.values_at(scripts_own));
}

void ResumePoints::reach(Moment moment) {
  const bool moves = moment == Moment::Update || moment == Moment::Step;
  if (at_start_ && !leading_ && moves) leading_ = changes_since_start(*at_start_);
  if (owed_) pay(*owed_);
  owed_.reset();
  sees_updates_ = sees_updates_ || moment == Moment::Update;
  if (open_) {
    Open open = *std::move(open_);
    open_.reset();
    moment == Moment::Finish ? settle_at_finish(open) : settle(open, moment);
  }
  if (!moves) return;
  ++moments_;
  has_moved_ = true;
  epoch_end_.reset();
  if (moment == Moment::Update) {
    ++uncounted_updates_;
    return;
  }
  has_stepped_ = true;
  if (uncounted_updates_ > 0) updates_a_step_ = std::exchange(uncounted_updates_, 0);
  if (!at_start_) return;
  first_step_ = changes_since_start(*at_start_);
  at_start_.reset();
  follow_step(nullptr);  // Shows early what the script does after a step.
}

void ResumePoints::note_epoch(const void* loader, EpochEvent event) {
  if (event != EpochEvent::Ended) {
    running_epochs_[loader] = event == EpochEvent::Started ? moments_ : -1;
    return;
  }
  const auto start = running_epochs_.extract(loader);
  const auto trains = [](const auto& each) {
    return each.second->role() <= Stateful::Role::Optimizer;
  };
  const bool would_see_training = moments_ > 0 || std::ranges::any_of(state_, trains);
  if (start && start.mapped() == moments_ && would_see_training)
    return;  // Nothing was trained on it.
  reach(Moment::EpochEnd);
  epoch_end_.emplace(Picture(state_), random_.state_dict());
}

void ResumePoints::amend(Open& open, ResumeNote::Status status) {
  open.note.status = status;
  ++open.note.revision;
  if (open.pending) committer_.annotate(open.pending->attempt().id, open.note);
}

bool ResumePoints::kept_the_bulk(const Open& open, Moment moment) const {
  if (open.kind == Open::Kind::EvaluationOfOtherWeights) return weights_.replaced().empty();
  // With no word of updates, the next step's own have been made by now.
  if (moment == Moment::Step && !sees_updates_) return true;
  return open.bulk && open.bulk->weights == BulkChecksum(state_).weights;
}

/// Returns false if a forward pass may read something of which it is not known whether the script
/// changed it after the step, or at the top of the next.
bool ResumePoints::sort_into_note(Open& open, Moment moment, const ScriptState& now,
                                  Edits edits) const {
  ResumeNote& note = open.note;
  const Edits leading = leading_ ? leading_->get().edits : Edits();
  const Places at_top = places_of(leading);
  const Places evaluated = places_of(open.evaluated);
  bool is_sure = true;
  for (const Edit& edit : edits) {
    if (lies_in(at_top, edit) || lies_in(evaluated, edit) || now.acts_only_at_update(edit.object))
      continue;
    if (moment == Moment::EpochEnd || (trailing_ && lies_in(*trailing_, edit))) {
      note.unless_evaluated.push_back(edit);
    } else {
      is_sure = false;
    }
  }
  std::erase_if(open.evaluated,
                [&](const Edit& edit) { return now.acts_only_at_update(edit.object); });
  note.unless_evaluated.insert(note.unless_evaluated.begin(), open.evaluated.begin(),
                               open.evaluated.end());

  // A sum that was reset and then added to may look unchanged.
  std::erase_if(edits, [&](const Edit& edit) { return lies_in(at_top, edit); });
  append(edits, now.values_at(leading));
  for (Edit& edit : edits) {
    const bool is_scripts_own = now.is_optimizer(edit.object) && lies_in(at_top, edit);
    (is_scripts_own ? note.by_default : note.at_update).push_back(std::move(edit));
  }
  return is_sure;
}

void ResumePoints::settle(Open& open, Moment moment) {
  if (open.kind == Open::Kind::Callbacks)
    return;  // They were cut off, and a restore calls them again.
  if (open.is_before_step && moment == Moment::Step) return amend(open, NoteStatus::Interim);
  if (open.is_unsure && open.pending && !open.is_vouched_for && moment != Moment::EpochEnd) {
    wants_save_ = true;
    return amend(open, NoteStatus::Interim);
  }

  const bool evaluated = open.kind != Open::Kind::Step;
  // At a step that had no update, what has changed is mostly that step's own work.
  if (evaluated || moment != Moment::Step || (sees_updates_ && habits_.changes_after_step)) {
    const ScriptState now(state_);
    ScriptState::Changes changes = open.before.changes_to(now, ranks_.several());
    if (moment == Moment::Update && !evaluated) {
      if (!trailing_) trailing_ = places_of(changes.edits);
      habits_.changes_after_step = habits_.changes_after_step || !changes.edits.empty();
    }
    const bool comes_too_late = moment == Moment::Step && !sees_updates_ &&
                                std::ranges::any_of(changes.edits, [&](const Edit& edit) {
                                  return now.is_optimizer(edit.object);
                                });
    if (evaluated && (open.has_left_out || !changes.is_complete || comes_too_late ||
                      !kept_the_bulk(open, moment))) {
      amend(open, NoteStatus::Interim);
      return note_miss();
    }
    const bool is_sure = sort_into_note(open, moment, now, std::move(changes.edits));
    // The next step's save takes its place, if there is one to be had.
    if (!is_sure && open.pending && moment == Moment::Update && !evaluated && !open.is_asked_for &&
        !open.is_vouched_for && misses_ == 0) {
      amend(open, NoteStatus::Interim);
      return note_miss();
    }
  }
  if (!open.pending) return;
  has_resume_point_ = true;
  misses_ = 0;
  if (!open.note.says_nothing() || open.note.revision == 0) amend(open, NoteStatus::Ready);
}

void ResumePoints::settle_at_finish(Open& open) {
  if (open.kind == Open::Kind::Callbacks) return amend(open, NoteStatus::Ready);
  // Weights that changed with no word of an update may as well have been loaded.
  if (open.is_before_step && !sees_updates_) return amend(open, NoteStatus::Interim);
  const bool evaluated = open.kind != Open::Kind::Step;
  ScriptState::Changes changes = changes_since(open.before);
  // After a break from a batch loop, the end of the epoch is still to come for a longer run.
  if (!evaluated && !running_epochs_.empty() && trailing_) {
    std::erase_if(changes.edits, [&](const Edit& edit) { return !lies_in(*trailing_, edit); });
  }
  if (evaluated && (open.has_left_out || !changes.is_complete)) wants_save_ = true;
  append(open.note.at_restore, std::move(open.evaluated));
  append(open.note.at_restore, std::move(changes.edits));
  if (!open.note.says_nothing() || open.note.revision == 0) amend(open, NoteStatus::Ready);
}

void ResumePoints::note_miss() {
  wants_save_ = true;
  if (++misses_ < most_misses) return;
  misses_ = 0;
  fail<CheckpointError>(
      "this run cannot be resumed: every step is followed by an evaluation, and weights or other "
      "large state change before the next one. Call step() or save() last, and evaluate before it "
      "or with checkpoints.every().");
}

ResumeNote ResumePoints::note_for_step() const {
  if (!follows_script_) return {};
  const bool is_followed = habits_.changes_after_step || habits_.evaluates_after_step ||
                           (is_unproven() && !has_resume_point_) || is_unsure();
  return {.status = is_followed ? NoteStatus::Pending : NoteStatus::Ready,
          .is_first = !has_resume_point_};
}

void ResumePoints::follow_step(std::shared_ptr<PendingSave> pending, const ResumeNote& note,
                               bool is_asked_for) {
  if (pending) wants_save_ = false;
  if (!follows_script_) return;
  open_ = Open{.kind = Open::Kind::Step,
               .pending = std::move(pending),
               .note = note,
               .before = ScriptState(state_),
               .is_asked_for = is_asked_for,
               .is_unsure = !is_asked_for && is_unsure()};
}

bool ResumePoints::is_unsure() const {
  return std::ranges::any_of(state_, [](const auto& each) { return each.second->is_unsure(); });
}

void ResumePoints::rely_on_step(Reliance why) {
  if (!open_ || !open_->pending || open_->kind != Open::Kind::Step) return;
  const bool is_followed = habits_.changes_after_step || habits_.evaluates_after_step;
  if (why == Reliance::Wait) {
    open_->is_vouched_for = has_resume_point_ = true;
    open_->note.is_first = false;
  } else if (is_pending() && (why == Reliance::Stop || (is_followed && !open_->is_asked_for))) {
    return;
  }
  if (is_pending() || open_->note.revision == 0) amend(*open_, NoteStatus::Ready);
}

ResumePoints::Evaluation ResumePoints::plan_evaluation() {
  using Kind = Open::Kind;
  Evaluation plan;
  if (!follows_script_) return plan;
  plan.note.is_first = !has_resume_point_;
  if (open_ && open_->kind == Kind::Callbacks) {
    plan.note.status = NoteStatus::Interim;
    return plan;
  }
  if (epoch_end_) {
    // The script runs again from the end of the batch loop, so the state must be as it was there.
    const Picture now(state_);
    auto changes = now.state.changes_to(epoch_end_->first.state, ranks_.several());
    if (changes.is_complete && now.bulk == epoch_end_->first.bulk) {
      plan.note.at_restore = std::move(changes.edits);
      plan.random_at_epoch_end = epoch_end_->second;
      return plan;
    }
  }
  const bool is_replaced = !weights_.replaced().empty();
  if (is_at_start() && !is_replaced) return plan;

  epoch_end_.reset();
  // With no word of updates and no step yet, a change of the weights is the training itself.
  const bool has_trained_unseen = is_replaced && !sees_updates_ && !has_stepped_;
  if (has_trained_unseen && open_) {
    open_->is_before_step = false;
    reach(Moment::Step);
    has_stepped_ = false;
  }
  if (is_replaced && !has_trained_unseen) {
    plan.note.status = NoteStatus::Interim;
    if (open_ && open_->pending) {
      open_->kind = Kind::EvaluationOfOtherWeights;
      amend(*open_, NoteStatus::Pending);
    } else {
      wants_save_ = true;
    }
    return plan;
  }
  // A resume from the step's own save would skip this evaluation.
  if (open_) amend(*open_, NoteStatus::Interim);
  open_.reset();
  plan.is_before_step = uncounted_updates_ > 0 || has_trained_unseen;
  habits_.evaluates_after_step = habits_.evaluates_after_step || !plan.is_before_step;
  plan.note.status = NoteStatus::Pending;
  return plan;
}

void ResumePoints::follow_evaluation(std::shared_ptr<PendingSave> pending, const Evaluation& plan) {
  if (plan.note.status == NoteStatus::Interim) return;
  wants_save_ = false;
  weights_.note_step();
  if (plan.note.is_ready()) {
    has_resume_point_ = true;
    misses_ = 0;
    return;
  }
  open_ = Open{.kind = Open::Kind::Evaluation,
               .pending = std::move(pending),
               .note = plan.note,
               .before = ScriptState(state_),
               .is_before_step = plan.is_before_step};
}

void ResumePoints::follow_callbacks(std::shared_ptr<PendingSave> pending, const ResumeNote& note) {
  has_resume_point_ = has_resume_point_ || note.is_ready();
  wants_save_ = false;
  open_ = Open{.kind = Open::Kind::Callbacks,
               .pending = std::move(pending),
               .note = note,
               .before = ScriptState(state_)};
}

void ResumePoints::enter_evaluation() {
  // The script evaluates at the top of its loop, and so is about to make these changes itself.
  if (owed_ && !open_)
    apply_edits(state_, owed_->restored.values_at(std::exchange(owed_->note.unless_evaluated, {})));
  at_entry_.reset();
  if (!open_ || open_->kind == Open::Kind::Step) return;
  at_entry_.emplace(state_);
  open_->bulk = at_entry_->bulk;
}

void ResumePoints::leave_evaluation(const std::function<bool(bool)>& on_any_rank) {
  ScriptState::Changes changes;
  if (at_entry_) {
    const Picture now(state_);
    changes = at_entry_->state.changes_to(now.state, ranks_.several());
    changes.is_complete = changes.is_complete && now.bulk == at_entry_->bulk;
    at_entry_.reset();
  }
  const bool has_left_out = on_any_rank(!changes.is_complete);
  if (!open_) return;
  open_->has_left_out = open_->has_left_out || has_left_out;
  append(open_->evaluated, std::move(changes.edits));
  if (open_->kind == Open::Kind::Callbacks) end_callbacks();
}

void ResumePoints::end_callbacks() {
  if (!open_) return;
  Open open = *std::move(open_);
  open_.reset();
  if (open.has_left_out) {
    // A restore calls them again, which gives the same state; unless the script does more yet.
    if (!open.note.is_ready()) return note_miss();
    wants_save_ = true;
    return;
  }
  open.note.due.clear();
  append(open.note.at_restore, std::move(open.evaluated));
  amend(open, open.note.status);
  follow_step(open.pending, open.note);
}

bool ResumePoints::expects_more(bool keeps_best) const {
  if (!follows_script_) return false;
  return habits_.evaluates_after_step ||
         (sees_updates_ && (habits_.changes_after_step || has_idle_object() || keeps_best));
}

}  // namespace dlrt
