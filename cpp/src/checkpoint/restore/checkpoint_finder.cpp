#include "checkpoint/restore/checkpoint_finder.h"

#include <algorithm>
#include <set>

#include "checkpoint/format/file_names.h"
#include "checkpoint/mirror/fetch.h"
#include "checkpoint/mirror/ranged_files.h"
#include "checkpoint/mirror/run_identity.h"
#include "storage/scratch.h"
#include "support/report.h"

namespace dlrt {

std::string CheckpointFinder::location() const {
  if (mirror_ == nullptr) return run_.path();
  if (is_scratch(run_.path().filename().string())) return mirror_->location;
  return fmt::format("{} or {}", run_.path().string(), mirror_->location);
}

std::vector<Entry> CheckpointFinder::list(bool metrics) {
  std::vector<Entry> entries;
  if (metrics) {
    entries = run_.entries();
  } else {
    const std::set<std::string> names = run_.names();
    for (const CheckpointId& id : run_.list()) {
      entries.push_back({.id = id, .abandoned = names.contains(abandoned_file.of(id))});
    }
  }
  for (Entry& entry : entries) entry.fragment = mirror_ == nullptr && run_.is_partial(entry.id);
  if (mirror_ == nullptr) return entries;

  listing_ = list_store(*mirror_);
  // What several disks hold between them counts only once the mirror has it.
  std::erase_if(entries, [&](const Entry& entry) {
    return !listing_.has(entry.id) && run_.is_partial(entry.id);
  });
  Summaries summaries;
  if (metrics)
    listing_.summarize(*mirror_, summaries, listing_.checkpoints(), /*manifests=*/false, {});
  for (const CheckpointId& id : listing_.checkpoints()) {
    const auto local = std::ranges::find(entries, id, &Entry::id);
    Entry& entry = local != entries.end() ? *local : entries.emplace_back(Entry{id});
    entry.metrics.merge(summaries[id.name()].entry.metrics);
    entry.abandoned = entry.abandoned || listing_.objects.contains(abandoned_file.of(id));
  }
  std::ranges::sort(entries, &CheckpointId::newer_than, &Entry::id);
  return entries;
}

std::optional<CheckpointId> CheckpointFinder::first_choice(const Choice& choice) {
  ResumeSelector selector(list(choice.best.has_value()), choice,
                          [this](Entry& entry) { fill_in(entry); });
  const Entry* picked = selector.next();
  return picked != nullptr ? std::optional(picked->id) : std::nullopt;
}

void CheckpointFinder::fill_in(Entry& entry) {
  std::string bad_note;
  try {
    if (!entry.description)
      entry.description = describe(load_manifest(run_.disk(), run_.path() / entry.id.name()));
  } catch (const CorruptionError&) {  // NOLINT(bugprone-empty-catch)
    // Loading it says what is wrong.
  }
  try {
    entry.note = run_.read_note(entry.id);
  } catch (const CorruptionError& error) {
    bad_note = error.what();
  }
  const bool has_note_there = listing_.objects.contains(note_file.of(entry.id));
  if (listing_.has(entry.id) && (!entry.description || has_note_there)) {
    Summaries summaries;
    listing_.summarize(*mirror_, summaries, {entry.id}, !entry.description, {});
    const Entry& there = summaries[entry.id.name()].entry;
    if (!entry.description) entry.description = there.description;
    if (there.note && (!entry.note || there.note->revision > entry.note->revision))
      entry.note = there.note;
    if (has_note_there && !entry.note) {
      bad_note = fmt::format("{}/{} cannot be read", mirror_->location, note_file.of(entry.id));
    }
  }
  if (!entry.note && !bad_note.empty()) damaged_notes_[entry.id.name()] = bad_note;
}

/// Each lasts only until a live job's next save, which may be less than a reader needs.
void CheckpointFinder::drop_continuous_saves(std::vector<Entry>& entries) {
  for (Entry& entry : entries) fill_in(entry);
  if (!std::ranges::all_of(entries, &Entry::is_transient))
    std::erase_if(entries, std::mem_fn(&Entry::is_transient));
}

void CheckpointFinder::check_nothing_found(const Choice& choice,
                                           const ResumeSelector& selector) const {
  if (choice.best) {
    std::set<std::string> recorded;
    for (const Entry& entry : selector.entries()) {
      for (const auto& [name, value] : entry.metrics) recorded.insert(name);
    }
    fail<CheckpointError>(
        "no checkpoint in {} has \"{}\" recorded. Pass it to record(). The recorded metrics are "
        "[{}].",
        location(), choice.best->metric, fmt::join(recorded, ", "));
  }
  if (choice.step && selector.is_explicit()) {
    fail<CheckpointError>("{} has no checkpoint of step {}. It has steps [{}].", location(),
                          *choice.step, fmt::join(steps_of(selector.entries()), ", "));
  }
  const auto& passed = selector.passed();
  if (!passed.empty() &&
      std::ranges::none_of(passed, [](const Entry* each) { return each->note->is_first; })) {
    fail<CheckpointError>(
        "step {0} in {1} was saved before the script had finished that step, as with an evaluation "
        "still to come, and no earlier checkpoint is left. To resume from it and skip the rest of "
        "that step, call restore(step={0}).",
        passed.front()->id.step, location());
  }
}

/// Parts that could be made whole are in the mirror by now, so the rest lack a disk.
void CheckpointFinder::abandon_fragments(Lineage& lineage, bool starts_afresh) const {
  if (mirror_ == nullptr) return;
  for (const CheckpointId& id : run_.list()) {
    if (listing_.has(id) || !run_.is_partial(id)) continue;
    try {
      const auto found = describe(load_manifest(run_.disk(), run_.path() / id.name()));
      if (found->ranks == ranks_.size()) {
        lineage.abandon({found->provenance.job, id.generation, id.sequence, id.sequence});
        if (!std::exchange(starts_afresh, false)) continue;
        warn(
            "starting afresh: {} has only some ranks' files of step {}, and the others are neither "
            "on any node's disk nor in {}.",
            run_.path().string(), id.step, mirror_->location);
      } else if (starts_afresh) {
        fail<CheckpointError>(
            "{} has only some ranks' files of step {}, which never reached {}. Start the job again "
            "with its {} ranks on the same nodes; or, to start afresh, move the directory away.",
            run_.path().string(), id.step, mirror_->location, found->ranks);
      }
    } catch (const CorruptionError&) {  // NOLINT(bugprone-empty-catch): it is a download that was
                                        // cut off.
    }
  }
}

/// A checkpoint that is fetched must mean the same to a later job that has no mirror, even if this
/// one is killed just after the fetch.
void CheckpointFinder::keep_note(const Entry& entry) const {
  const std::string name = note_file.of(entry.id);
  if (!entry.note || !listing_.objects.contains(name)) return;
  const std::string text = encode_note(*entry.note);
  FileSystem& disk = run_.disk();
  if (disk.status(run_.path() / name) &&
      read_text(disk, run_.path() / name, max_manifest_bytes) == text)
    return;
  open_store(run_.path(), run_.shared_disk())->put({{.key = name, .text = text}}, {});
}

/// Or else what this job records for it would replace them.
void CheckpointFinder::keep_metrics(const CheckpointId& id) const {
  const std::string name = metrics_file.of(id);
  if (!listing_.objects.contains(name) || run_.disk().exists(run_.path() / name)) return;
  for (const auto& [key, text] : mirror_->read({name}, {}))
    open_store(run_.path(), run_.shared_disk())->put({{.key = key, .text = text}}, {});
  run_.forget(id);
}

CheckpointFinder::Found CheckpointFinder::load_first_good(const Choice& choice, const Load& load) {
  std::optional<ResumeSelector> selector;  // Only rank 0 has one, and knows of the damage.
  const Entry* picked = nullptr;
  bool was_overtaken = false;
  std::vector<std::string> damage;
  Found found;
  const auto pick = [&]() -> std::string {
    if (!selector) {
      std::vector<Entry> entries = list(choice.best.has_value());
      found.run_id = mirror_ != nullptr ? common_run_id(run_, *mirror_, listing_) : run_id_of(run_);
      if (was_overtaken) drop_continuous_saves(entries);
      selector.emplace(std::move(entries), choice, [this](Entry& entry) { fill_in(entry); });
    }
    while ((picked = selector->next()) != nullptr && choice.resumes &&
           damaged_notes_.contains(picked->id.name())) {
      damage.push_back(damaged_notes_[picked->id.name()]);
    }
    if (picked == nullptr && !damage.empty()) {
      fail<CheckpointError>(
          "cannot restore from {}: every checkpoint that could be restored is damaged:{}\n  "
          "Nothing was changed. Bring back a good copy, or move the directory away to start "
          "afresh.",
          location(), indented(damage));
    }
    if (picked == nullptr) check_nothing_found(choice, *selector);
    const std::string& owner =
        picked && picked->description ? picked->description->provenance.run : found.run_id;
    if (choice.resumes && !owner.empty() && !found.run_id.empty() && owner != found.run_id) {
      fail<CheckpointError>(
          "{} in {} was saved by another run. Move it elsewhere; to start from it, pass it as "
          "source= with an empty directory.",
          picked->id.name(), location());
    }
    if (picked != nullptr) {
      keep_note(*picked);
      keep_metrics(picked->id);
    }
    if (choice.resumes) {
      found.inheritance = selector->inheritance(picked);
      abandon_fragments(found.inheritance.lineage, picked == nullptr);
    }
    return packed(picked ? picked->id.name() : "", picked && listing_.has(picked->id), found.run_id,
                  encode_note(picked && picked->note ? *picked->note : ResumeNote{}),
                  selector->is_explicit(), picked != selector->head(),
                  selector->was_rolled_back_so());
  };

  while (true) {
    const Fields fields = unpack(ranks_.decide("restore()", pick));
    found.id = CheckpointId::parse(fields.at(0));
    found.run_id = fields.at(2);
    found.note = decode_note(fields.at(3));
    found.is_explicit = fields.at(4) == "true";
    found.is_rollback = found.is_explicit && fields.at(5) == "true";
    found.was_rolled_back_so = fields.at(6) == "true";
    if (!found.id) break;
    try {
      load_one(found.id->name(), fields.at(1) == "true", load);
      break;
    } catch (const CorruptionError& error) {
      if (!ranks_.leads()) continue;
      if (std::ranges::count(list(), *found.id, &Entry::id) == 0) {
        selector.reset();  // A live job pruned it as it was being read.
        was_overtaken = true;
        continue;
      }
      damage.emplace_back(error.what());
      run_.mark_damaged(*found.id);
    }
  }
  if (!selector) return found;
  for (const std::string& what : damage) {
    warn("skipped a damaged checkpoint: {}. Restored {} instead.", what,
         found.id.value_or(CheckpointId{}).name());
  }
  if (!selector->entries().empty()) found.newest = selector->entries().front().id;
  if (!selector->passed().empty()) found.passed = selector->passed().front()->id;
  found.listing = listing_;
  return found;
}

void CheckpointFinder::load_one(const std::string& name, bool is_mirrored, const Load& load) {
  const std::string purpose = "the restore of " + name;
  const Path checkpoint = run_.path() / name;
  Fetcher fetcher(run_, is_mirrored ? mirror_ : nullptr, name);
  stored.reset();
  const bool is_ranged = is_mirrored && mirror_->memory_transfers() != nullptr;
  ranged_files_ = is_ranged ? with_ranged_files(run_.disk(), *mirror_,
                                                CheckpointId::parse(name).value_or(CheckpointId{}),
                                                listing_.objects, !keeps_shared_files)
                            : nullptr;
  bool is_loaded = false;
  bool is_expected = !is_mirrored && topology_.count == 1;

  std::set<std::string> avoided;
  const auto avoid = [&](const CorruptionError& damage) {
    const auto is_new = [&](const Path& file) {
      return is_shared(file.filename().string()) && avoided.insert(file.filename()).second;
    };
    return loads_in_place && !damage.files().empty() && std::ranges::all_of(damage.files(), is_new);
  };

  // Returns this rank's keeper, and the files that it wants from it.
  const auto attempt = [&]() -> std::string {
    if (is_loaded) return "";
    if (is_expected) ranks_.await(run_.path(), [&] { return run_.shows(name); });
    if (is_mirrored && is_expected) run_.disk().list(checkpoint);  // Makes NFS look again.
    while (true) {
      try {
        stored.reset();
        stored = std::make_unique<CheckpointReader>(is_ranged ? *ranged_files_ : run_.disk(),
                                                    checkpoint);
        stored->avoided = avoided;
        stored->shares_disk = topology_.count < static_cast<size_t>(ranks_.size());
        load(*stored);
        is_loaded = true;
        return "";
      } catch (const CorruptionError& damage) {
        try {
          return packed(topology_.keeper, pack(fetcher.remedy_for(damage, stored.get())));
        } catch (const CorruptionError&) {
          if (!avoid(damage)) throw;
        }
      }
    }
  };
  const auto merge = [](const std::vector<std::string>& wishes) {
    std::set<std::string> distinct(wishes.begin(), wishes.end());
    distinct.erase("");
    return pack({distinct.begin(), distinct.end()});
  };

  while (true) {
    const Fields wishes = unpack(ranks_.combine(purpose, attempt, merge));
    if (wishes.empty()) break;
    std::set<std::string> files;
    for (const std::string& wish : wishes) {
      const Fields fields = unpack(wish);
      if (std::stoi(fields.at(0)) != topology_.keeper) continue;
      for (const std::string& file : unpack(fields.at(1))) files.insert(file);
    }
    ranks_.each_however_long(purpose,
                             [&] { fetcher.fetch(files, topology_.keeper == ranks_.rank()); });
    is_expected = true;
  }
  if (topology_.keeper == ranks_.rank()) fetcher.finish(topology_.count == 1, avoided);
  for (const std::string& file : avoided) {
    warn(
        "{} is damaged or missing, but the state already had those tensors. The next save writes "
        "them again.",
        (checkpoint / file).string());
  }
}

}  // namespace dlrt
