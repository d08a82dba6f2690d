#include "checkpoint/manager/run_claim.h"

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/run_identity.h"
#include "storage/scratch.h"
#include "support/hash.h"
#include "support/meter_log.h"
#include "support/report.h"

namespace dlrt {

RunClaim::RunClaim(RunResources& shared)
    : retention_(shared.retention),
      ranks_(shared.ranks),
      run_(shared.run),
      mirror_(shared.mirror.get()),
      store_(shared.store),
      committer_(shared.committer),
      writer_{.job = random_token().substr(0, 12)} {}

void RunClaim::note_restore(const CheckpointFinder::Found& found) {
  has_restored_ = true;
  provenance_ = found.inheritance;
  if (claimed()) return;
  set_run_id(found.run_id);
  newest_seen_ = found.newest;
  if (mirror_ != nullptr && ranks_.leads()) {
    mirror_->note_listing(found.listing);
    take_meter_log(found.listing);
  }
}

SaveRequest RunClaim::next_save(int64_t step, const Habits& habits) {
  const CheckpointId id{step, generation_, ++sequence_};
  provenance_.run = writer_.run;
  provenance_.job = writer_.job;
  provenance_.habits = habits;
  provenance_.lineage.extend({writer_.job, generation_, sequence_, sequence_});
  add_rules(provenance_.pins, retention_, id);
  return {id, provenance_};
}

StorageTopology RunClaim::topology() {
  if (!topology_) topology_ = mirror_ != nullptr ? find_topology(run_, ranks_) : StorageTopology{};
  return *topology_;
}

void RunClaim::note_rollback(int64_t step) {
  if (std::ranges::count(provenance_.rollbacks, step) == 0) provenance_.rollbacks.push_back(step);
}

std::string RunClaim::run_id() const {
  const std::scoped_lock lock(run_id_mutex_);
  return writer_.run;
}

void RunClaim::set_run_id(std::string id) {
  const std::scoped_lock lock(run_id_mutex_);
  writer_.run = std::move(id);
}

/// If the last job ran on another disk, the meter's log in the mirror is the newer.
void RunClaim::take_meter_log(const Listing& listing) const {
  const auto there = listing.objects.find(meter_log_name);
  const auto here = run_.disk().status(run_.path() / meter_log_name);
  if (there == listing.objects.end() ||
      (here && (listing.newest_generation() <= run_.newest_generation() ||
                here->bytes == there->second.bytes))) {
    return;
  }
  const Path scratch = run_.path() / scratch_name();
  try {
    store_->get({meter_log_name}, scratch);
    run_.disk().rename(scratch / meter_log_name, run_.path() / meter_log_name);
  } catch (const std::exception& error) {
    warn("cannot fetch the meter's log from {}: {}", store_->location, error.what());
  }
  remove_tree(run_.disk(), scratch);
}

void RunClaim::refuse_unseen(const Listing& listing) const {
  std::vector<CheckpointId> here = run_.list();
  if (mirror_ != nullptr && has_restored_)
    std::erase_if(here, [&](const CheckpointId& id) { return run_.is_partial(id); });
  for (const auto& [ids, place] :
       {std::pair(here, run_.path().string()),
        std::pair(listing.checkpoints(), mirror_ != nullptr ? store_->location : "")}) {
    if (ids.empty() || (newest_seen_ && !ids.front().newer_than(*newest_seen_))) continue;
    if (!has_restored_) {
      fail<CheckpointError>(
          "{} already holds checkpoints. Call restore() to resume from them, or choose another {} "
          "to start afresh.",
          place, place == run_.path() ? "directory" : "mirror");
    }
    fail<CheckpointError>(
        "another job has saved step {} in {} since this job's restore(). Nothing was changed. "
        "Restart this job to resume from there, or give it its own directory and mirror.",
        ids.front().step, place);
  }
}

/// On rank 0. The mirror goes first, since it is where jobs on other instances look.
bool RunClaim::claim_generation(int64_t least, bool has_work_to_lose) {
  std::optional<Listing> listing =
      mirror_ != nullptr ? mirror_->look(has_work_to_lose) : std::nullopt;
  refuse_unseen(listing.value_or(Listing{}));
  std::string id = listing ? common_run_id(run_, *store_, *listing) : run_id_of(run_);
  if (id.empty()) id = writer_.run.empty() ? random_token() : writer_.run;
  if (!provenance_.run.empty() && provenance_.run != id) {
    fail<CheckpointError>(
        "{} now holds a different run from the one that this job restored. Restart the job.",
        run_.path().string());
  }
  if (const std::string last = mirror_ != nullptr ? "" : run_.status_field("mirror");
      !last.empty()) {
    log_info(
        "this job has no mirror, so its checkpoints will not reach {}, which the previous job used",
        last);
  }
  set_run_id(id);
  if (!run_.list().empty()) run_.set_id(id);
  for (writer_.generation = least;; ++writer_.generation) {
    if (mirror_ != nullptr) writer_.generation = mirror_->claim(writer_, listing);
    if (run_.claim(writer_.generation)) break;
  }
  run_.set_id(id);
  return mirror_ != nullptr && mirror_->start(std::move(listing), topology().count - 1);
}

void RunClaim::claim(int64_t step, bool has_work_to_lose) {
  if (claimed()) return;
  committer_.drain();
  committer_.set_topology(topology());
  committer_.set_job(writer_.job);
  const bool keeps = ranks_.leads() || keeps_another_disk();
  const auto writing = [](const auto& work) -> std::string {
    try {
      return work();
    } catch (const std::system_error& error) {
      fail<CheckpointError>("cannot write checkpoints: {}. Choose a writable directory.",
                            error.what());
    }
  };

  const auto look = [&] { return std::to_string(keeps ? run_.newest_generation() : 0); };
  const auto lead = [&](const std::vector<std::string>& generations) {
    int64_t least = 1;
    for (const std::string& each : generations)
      least = std::max<int64_t>(least, std::stoll(each) + 1);
    return writing([&] {
      const bool has_mirror = claim_generation(least, has_work_to_lose);
      const std::string token = random_token();
      if (ranks_.several()) run_.sign_claim(token);
      return packed(writer_.generation, token, writer_.run, has_mirror);
    });
  };
  const std::string purpose =
      fmt::format("the first step after {}{}", step, mirror_ != nullptr ? ", with a mirror" : "");
  const Fields claim = unpack(ranks_.combine(purpose, look, lead));
  const int64_t generation = writer_.generation = std::stoll(claim.at(0));
  set_run_id(claim.at(2));

  const auto follow = [&] {
    if (keeps_another_disk()) {
      if (const std::string id = run_id_of(run_); !id.empty() && id != writer_.run) {
        fail<CheckpointError>(
            "{} holds a different run from rank 0's directory. Use an empty directory on this "
            "node.",
            run_.path().string());
      }
      if (!run_.claim(generation))
        fail<CheckpointError>(
            "another job is starting in {}. Stop it, or use a different directory.",
            run_.path().string());
      run_.sign_claim(claim.at(1));
      run_.set_id(writer_.run);
      mirror_->join(writer_, claim.at(3) == "true", ranks_);
    } else if (mirror_ != nullptr && !ranks_.leads()) {
      mirror_->follow();
    }
    ranks_.await(run_.path(), [&] { return run_.shows_claim(generation, claim.at(1)); });
    return "";
  };
  ranks_.combine(
      "the first step", [&] { return writing(follow); },
      [&](const auto&) {
        if (mirror_ != nullptr)
          committer_.review();  // The last job may have left something to upload.
        return "";
      });
  generation_ = generation;
  if (keeps) {
    committer_.set_status("running", step);
  } else {
    run_.follow(generation);
  }
}

}  // namespace dlrt
