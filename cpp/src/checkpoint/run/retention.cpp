#include "checkpoint/run/retention.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/format/file_names.h"
#include "support/report.h"

namespace dlrt {
namespace {

using Names = std::set<std::string>;

/// A later save of a step replaces an earlier one, unless they lie on different branches.
void pin_steps(std::span<const Entry> entries, const Lineage& lineage,
               const std::function<bool(int64_t)>& is_kept, Names& kept) {
  std::set<int64_t> replaced;
  for (const Entry& entry : entries) {
    if (!is_kept(entry.id.step)) continue;
    const bool is_own = lineage.descends_from(entry.id, entry.job());
    if (replaced.contains(entry.id.step) && (is_own || !entry.is_resume_point())) continue;
    kept.insert(entry.id.name());
    if (is_own && !entry.damaged && entry.is_resume_point()) replaced.insert(entry.id.step);
  }
}

void pin_best(std::span<const Entry> entries, const Best& best, Names& kept) {
  std::set<std::pair<int64_t, double>> results;
  for (const Entry& entry : ranked(entries, best)) {
    if (std::ssize(results) == best.k) break;
    if (entry.damaged || results.emplace(entry.id.step, entry.metrics.at(best.metric)).second) {
      kept.insert(entry.id.name());
    }
  }
}

void pin_by_rule(std::span<const Entry> entries, const Lineage& lineage, const KeepRule& rule,
                 Names& kept) {
  std::map<int64_t, Metrics> steps;
  for (const Entry& entry : entries) {
    if (!entry.damaged && !entry.is_transient())
      steps[entry.id.step].insert(entry.metrics.begin(), entry.metrics.end());
  }
  if (steps.empty()) return;
  try {
    const std::vector<int64_t> listed = rule(steps);
    const std::set<int64_t> chosen(listed.begin(), listed.end());
    pin_steps(entries, lineage, [&](int64_t step) { return chosen.contains(step); }, kept);
    // The rule saw a step's metrics as one, so the save that has them stays too.
    for (const Entry& entry : entries) {
      if (chosen.contains(entry.id.step) && !entry.metrics.empty()) kept.insert(entry.id.name());
    }
  } catch (const std::exception& error) {
    warn("keep_rule failed, so no checkpoint is pruned: {}", error.what());
    for (const Entry& entry : entries) kept.insert(entry.id.name());
  }
}

}  // namespace

void read_markers(Entry& entry, const std::function<bool(const std::string&)>& exists) {
  entry.pinned = exists(pinned_file.of(entry.id));
  entry.unpinned = exists(unpinned_file.of(entry.id));
  entry.evaluated = exists(evaluated_file.of(entry.id));
  entry.abandoned = exists(abandoned_file.of(entry.id));
}

std::vector<int64_t> steps_of(std::span<const Entry> entries) {
  std::set<int64_t> steps;
  for (const Entry& entry : entries) steps.insert(entry.id.step);
  return {steps.begin(), steps.end()};
}

std::vector<Entry> ranked(std::span<const Entry> newest_first, const Best& best) {
  std::vector<Entry> scored;
  for (const Entry& entry : newest_first) {
    const auto metric = entry.metrics.find(best.metric);
    if (metric != entry.metrics.end() && !std::isnan(metric->second)) scored.push_back(entry);
  }
  const double sign = (best.mode ? *best.mode : mode_for(best.metric)) == Best::Mode::Min ? 1 : -1;
  std::ranges::stable_sort(scored, {}, [&](const Entry& entry) {
    return std::pair(sign * entry.metrics.at(best.metric), entry.id.step);
  });
  return scored;
}

const Lineage* newest_lineage(std::span<const Entry> newest_first, const std::string* job) {
  for (const Entry& entry : newest_first) {
    if (entry.damaged || !entry.description || (job != nullptr && *entry.job() != *job)) continue;
    return &entry.description->provenance.lineage;
  }
  return nullptr;
}

Names pinned(std::span<const Entry> newest_first, const Lineage& lineage, const Retention& policy) {
  std::vector<PinRule> rules;
  add_rules(rules, policy, {max_step, max_step, max_step});
  for (const Entry& entry : newest_first) {
    if (!entry.description) continue;
    for (const PinRule& rule : entry.description->provenance.pins) add_rule(rules, rule);
  }
  const auto is_own = [&](const Entry& entry) {
    return lineage.descends_from(entry.id, entry.job());
  };

  Names kept;
  for (const PinRule& rule : rules) {
    const auto newest = std::ranges::find_if(
        newest_first, [&](const Entry& entry) { return !entry.id.newer_than(rule.until); });
    std::vector<Entry> covered(newest, newest_first.end());
    if (const int64_t every = rule.every.value_or(0); every > 0)
      pin_steps(covered, lineage, [&](int64_t step) { return step % every == 0; }, kept);
    if (!rule.best) continue;
    pin_best(covered, *rule.best, kept);
    // A better result on another branch does not displace this branch's best.
    std::erase_if(covered, std::not_fn(is_own));
    pin_best(covered, *rule.best, kept);
  }

  if (policy.keep_rule) pin_by_rule(newest_first, lineage, policy.keep_rule, kept);

  std::vector<Entry> own_first(newest_first.begin(), newest_first.end());
  std::ranges::stable_partition(own_first, is_own);
  Names seen;
  for (const Entry& entry : own_first) {
    if (entry.damaged || !entry.description) continue;
    const bool is_newest = &entry == &own_first.front();
    for (const std::string& name : entry.description->names) {
      if (seen.insert(name).second && !is_newest) kept.insert(entry.id.name());
    }
  }

  for (const Entry& entry : newest_first) {
    if (entry.unpinned) kept.erase(entry.id.name());
    if (entry.pinned || entry.held) kept.insert(entry.id.name());
  }
  return kept;
}

std::vector<CheckpointId> expired(std::span<const Entry> newest_first, const Lineage* lineage,
                                  const Retention& policy) {
  if (lineage == nullptr ||
      (!policy.keep_last && std::ranges::none_of(newest_first, &Entry::is_transient)))
    return {};
  const Names pins = pinned(newest_first, *lineage, policy);

  std::vector<CheckpointId> result;
  struct Count {
    int64_t all = 0;
    int64_t own = 0;  ///< An abandoned branch ages out, and takes no ancestor's place meanwhile.
  };
  // Continuous saves do not age the others, so those reach as far back as they would without them.
  Count newer_regular;
  Count newer_kept;
  bool has_ready = false;
  bool has_resume_point = false;  // A ready one that is finite.
  for (const Entry& entry : newest_first) {
    const bool is_own = lineage->descends_from(entry.id, entry.job());
    const bool is_replaced =
        is_own || entry.unpinned || lineage->has_abandoned(entry.id, entry.job());
    const bool is_ready = is_own && !entry.damaged && entry.is_resume_point() && entry.description;
    const bool resumes = is_ready && entry.description->finite;
    const bool is_regular = !entry.description || !entry.description->provenance.is_transient;
    const Count& newer = is_regular ? newer_regular : newer_kept;
    const bool has_aged =
        entry.is_transient()
            ? has_ready
            : policy.keep_last && (is_own ? newer.own : newer.all) >= *policy.keep_last;
    if (is_replaced && has_aged && (has_resume_point || !resumes) &&
        !pins.contains(entry.id.name())) {
      result.push_back(entry.id);
    }
    if (entry.damaged) continue;
    const auto count_in = [&](Count& count) {
      ++count.all;
      count.own += is_own ? 1 : 0;
    };
    if (is_regular) count_in(newer_regular);
    if (!entry.is_transient()) count_in(newer_kept);
    has_ready = has_ready || (is_ready && !entry.provisional);
    has_resume_point = has_resume_point || (resumes && !entry.provisional);
  }
  std::ranges::reverse(result);
  return result;
}

}  // namespace dlrt
