#include "checkpoint/mirror/claim.h"

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/run_identity.h"
#include "storage/scratch.h"
#include "support/hash.h"
#include "support/report.h"

namespace dlrt {

void MirrorClaim::note_listing(const Listing& listing) {
  const std::vector<CheckpointId> ids = listing.checkpoints();
  listed_generation_ = listing.newest_generation();
  listed_newest_ = ids.empty() ? std::nullopt : std::optional(ids.front());
}

void MirrorClaim::check_still_there(const Listing& listing) const {
  if (listing.newest_generation() < listed_generation_.value_or(0)) throw ClaimLost();
}

int64_t MirrorClaim::take(RunWriter writer, const Listing& listing, const std::stop_token& stop) {
  writer_ = std::move(writer);
  writer_.generation = std::max(writer_.generation, listing.newest_generation() + 1);
  attempted_ = writer_.generation;
  while (!store_.create(claim_file.of(attempted_), stop)) ++attempted_;
  writer_.generation = attempted_;
  record_identity(listing, stop);
  return writer_.generation;
}

void MirrorClaim::put_off(RunWriter writer) {
  writer_ = std::move(writer);
  is_held_ = false;
}

void MirrorClaim::catch_up(const std::stop_token& stop) {
  const Listing listing = list_store(store_, stop);
  check_still_there(listing);
  const std::string id = run_id_of(store_, listing);
  const std::vector<CheckpointId> ids = listing.checkpoints();
  if (id.empty() ? !ids.empty() && !was_listed() : id != writer_.run) {
    fail<TakenOver>(
        "the mirror {} is reachable again but now holds a different run, so this job must stop. "
        "This job's checkpoints are in {}. Give each run its own mirror.",
        store_.location, run_.path().string());
  }
  const int64_t newest = listing.newest_generation();
  if (newest == 0 && !is_url(store_.location) && run_.shows(mirror_marker(store_)))
    throw ClaimLost();
  const bool may_be_ours = attempted_ == writer_.generation;
  const bool has_news =
      !ids.empty() && (!listed_newest_ || ids.front().newer_than(*listed_newest_));
  if (has_news || newest > writer_.generation || (newest == writer_.generation && !may_be_ours)) {
    fail_taken_over(newest);
  }
  attempted_ = writer_.generation;
  if (!store_.create(claim_file.of(attempted_), stop) && !may_be_ours) fail_taken_over(attempted_);
  record_identity(listing, stop);
}

void MirrorClaim::record_identity(const Listing& listing, const std::stop_token& stop) {
  if (!is_url(store_.location)) require_rename(run_.disk(), store_.location);
  const std::string own = run_id_file.around(writer_.run);
  if (!listing.objects.contains(own)) store_.create(own, stop);
  Keys others;
  for (const auto& [key, status] : listing.objects) {
    if (is_token(run_id_file.middle(key)) && key != own) others.push_back(key);
  }
  store_.remove(others, stop);
  store_.check_writable(stop);
  store_.abort_uploads(is_run_key, stop);
  is_held_ = true;
}

void MirrorClaim::check(const Listing& listing) const {
  const int64_t newest = listing.newest_generation();
  if (newest > writer_.generation) fail_taken_over(newest);
  if (!listing.objects.contains(claim_file.of(writer_.generation)) ||
      !listing.objects.contains(run_id_file.around(writer_.run))) {
    throw ClaimLost();
  }
}

void MirrorClaim::fail_taken_over(int64_t generation) const {
  fail<TakenOver>(
      "another job has taken over {} (that job is generation {}, and this job is {}), so this job "
      "must stop. Give each run its own mirror.",
      store_.location, generation, writer_.generation);
}

void require_mounted(Store& store, const RunWriter& writer) {
  if (is_url(store.location)) return;
  const Keys keys{claim_file.of(writer.generation), run_id_file.around(writer.run)};
  if (store.read(keys, {}).size() < keys.size()) throw ClaimLost();
}

}  // namespace dlrt
