#include "distributed/control_group.h"

#include <map>

#include "distributed/agreement.h"
#include "support/report.h"

namespace dlrt {

/// Guarded by the job's lock, and owned by the job.
struct ControlGroup::Shared {
  /// One exchange, as rank 0 collects it.
  struct Gathering {
    int first = 0;
    std::string purpose;
    std::map<int, std::string> texts;
  };
  struct Outcome {
    bool succeeded = false;
    std::string text;
  };

  Shared(ControlPlane& owner, const std::string& kind)
      : job(owner),
        channel(job.new_channel(kind)),
        agreement(
            job.member.size, [this](const auto& message) { job.to_hub(channel, encode(message)); },
            [this](const auto& message) { job.to_all(channel, encode(message)); }) {}

  static std::string encode(const Agreement::Message& message) {
    return packed("round", static_cast<int>(message.kind), message.number,
                  static_cast<int>(message.action));
  }

  void receive(int from, const Fields& fields) {
    const std::string& word = fields.at(0);
    if (word == "round") {
      agreement.receive(from,
                        {static_cast<Agreement::Message::Kind>(std::stoi(fields.at(1))),
                         std::stoll(fields.at(2)), static_cast<Action>(std::stoi(fields.at(3)))});
      job.expect(channel, agreement.frozen());
    } else if (word == "announce") {
      if (relayed.insert(fields.at(1)).second) {
        job.to_all(channel, packed("news", fields[1], fields.at(2)));
      }
    } else if (word == "news") {
      news.emplace(fields.at(1), fields.at(2));
    } else if (word == "back") {
      if (const int64_t number = std::stoll(fields.at(1)); ++returned[number] == job.member.size) {
        returned.erase(number);
        job.to_all(channel, packed("regrouped"));
      }
    } else if (word == "regrouped") {
      ++regroupings_ended;
    } else if (word == "give") {
      gather(from, std::stoll(fields.at(1)), fields.at(2), fields.at(3));
    } else if (const int64_t number = std::stoll(fields.at(1)); number >= exchanges) {
      outcomes[number] = {word == "result", fields.at(2)};
    }
  }

  void gather(int from, int64_t number, const std::string& purpose, const std::string& text) {
    if (refused.contains(number)) return;
    Gathering& gathering = gatherings.try_emplace(number, Gathering{from, purpose}).first->second;
    gathering.texts[from] = text;
    if (purpose == gathering.purpose) return;
    job.to_all(channel, packed("refusal", number,
                               fmt::format("rank {} is at {}, and rank {} at {}. Every rank must "
                                           "make the same calls",
                                           gathering.first, gathering.purpose, from, purpose)));
    refused.insert(number);
    gatherings.erase(number);
  }

  std::vector<int> absent_from(int64_t number) {
    std::vector<int> ranks;
    for (int rank = 0; rank < job.member.size; ++rank) {
      if (!gatherings[number].texts.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  ControlPlane& job;
  const std::string channel;
  Agreement agreement;
  std::map<std::string, std::string> news;
  int64_t regroupings = 0;
  int64_t regroupings_ended = 0;
  int64_t exchanges = 0;  ///< Those begun.
  std::map<int64_t, Outcome> outcomes;

  // Rank 0's own.
  std::set<std::string> relayed;
  std::map<int64_t, Gathering> gatherings;
  std::set<int64_t> refused;
  std::map<int64_t, int> returned;
};

ControlGroup::ControlGroup(std::shared_ptr<ControlPlane> job, const std::string& kind)
    : job_(std::move(job)) {
  const ControlPlane::Lock lock = job_->lock();
  shared_ = std::make_shared<Shared>(*job_, kind);
  job_->listen(shared_->channel, [shared = shared_](int from, const Fields& fields) {
    shared->receive(from, fields);
  });
}

const std::string& ControlGroup::name() const {
  return shared_->channel;
}

void ControlGroup::request(Action action) {
  const ControlPlane::Lock lock = job_->lock();
  shared_->agreement.request(action);
  job_->expect(name(), shared_->agreement.frozen());
}

void ControlGroup::request_and_wait(ControlPlane::Lock& lock, Action wanted) {
  Agreement& agreement = shared_->agreement;
  agreement.request(wanted);
  if (!agreement.frozen()) return;
  job_->wait(
      lock, [&] { return !agreement.frozen(); }, "the agreement on which step to save at",
      [&] { return agreement.unheard(); });
}

Action ControlGroup::step(Action wanted) {
  ControlPlane::Lock lock = job_->lock();
  request_and_wait(lock, wanted);
  return shared_->agreement.step();
}

std::optional<int64_t> ControlGroup::move_to(int64_t steps, Action wanted) {
  ControlPlane::Lock lock = job_->lock();
  request_and_wait(lock, wanted);
  return shared_->agreement.move_to(steps);
}

bool ControlGroup::halt() {
  ControlPlane::Lock lock = job_->lock();
  Agreement& agreement = shared_->agreement;
  agreement.halt();
  job_->wait(
      lock, [&] { return agreement.halted_by().has_value(); }, "the coordinated stop",
      [] { return std::vector{0}; });
  return agreement.halted_by() == rank();
}

bool ControlGroup::halted() {
  const ControlPlane::Lock lock = job_->lock();
  return shared_->agreement.halted_by().has_value();
}

void ControlGroup::regroup(bool wait) {
  ControlPlane::Lock lock = job_->lock();
  const int64_t number = ++shared_->regroupings;
  job_->to_hub(name(), packed("back", number));
  if (!wait) return;
  job_->wait(
      lock, [&] { return shared_->regroupings_ended >= number || shared_->agreement.halted_by(); });
}

void ControlGroup::announce(const std::string& subject, const std::string& text) {
  const ControlPlane::Lock lock = job_->lock();
  if (!shared_->news.contains(subject)) job_->to_hub(name(), packed("announce", subject, text));
}

std::optional<std::string> ControlGroup::announcement(const std::string& subject) {
  const ControlPlane::Lock lock = job_->lock();
  const auto found = shared_->news.find(subject);
  return found == shared_->news.end() ? std::nullopt : std::optional(found->second);
}

std::string ControlGroup::exchange(const std::string& purpose, const std::string& text,
                                   const Combine& combine) {
  ControlPlane::Lock lock = job_->lock();
  Shared& shared = *shared_;
  const int64_t number = ++shared.exchanges;
  job_->to_hub(name(), packed("give", number, purpose, text));
  const auto is_gathered = [&] {
    const auto found = shared.gatherings.find(number);
    return found != shared.gatherings.end() && std::ssize(found->second.texts) == size();
  };
  job_->wait(
      lock,
      [&] {
        return shared.outcomes.contains(number) || is_gathered() || shared.agreement.halted_by();
      },
      purpose, [&] { return shared.absent_from(number); });

  if (auto outcome = shared.outcomes.extract(number)) {
    if (!outcome.mapped().succeeded) fail<PeerError>("{}", outcome.mapped().text);
    return std::move(outcome.mapped().text);
  }
  if (!is_gathered()) throw Halted();
  std::vector<std::string> texts;
  texts.reserve(size());
  for (auto& [from, given] : shared.gatherings[number].texts) texts.push_back(std::move(given));
  shared.gatherings.erase(number);
  lock.unlock();
  std::string result = combine(texts);
  lock.lock();
  job_->to_others(name(), packed("result", number, result));
  return result;
}

void ControlGroup::barrier(const std::string& purpose) {
  exchange(purpose, "", [](const std::vector<std::string>&) { return ""; });
}

void ControlGroup::withdraw(const std::string& purpose) {
  const ControlPlane::Lock lock = job_->lock();
  job_->to_hub(name(), packed("give", ++shared_->exchanges, purpose, ""));
}

}  // namespace dlrt
