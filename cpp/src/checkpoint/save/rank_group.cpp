#include "checkpoint/save/rank_group.h"

#include "checkpoint/format/manifest.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

/// NFS may remember for this long that a name is not there.
constexpr ControlPlane::Seconds name_cache{60};

/// Ranks that are further than this from the agreed poll share no collectives with the first.
constexpr int64_t most_polls_apart = most_polls_ahead + 2;
constexpr int64_t polls_an_evaluation = int64_t{1} << 32;

// A text's first byte says what it is. Later ones outrank earlier ones.
constexpr char result_mark = '0';
constexpr char damage_mark = '1';
constexpr char error_mark = '2';

std::string attempted(const RankGroup::Work& work, std::exception_ptr& failure) {
  try {
    return result_mark + work();
  } catch (const Abandoned&) {
    throw;
  } catch (const std::exception& error) {
    failure = std::current_exception();
    return (dynamic_cast<const CorruptionError*>(&error) != nullptr ? damage_mark : error_mark) +
           std::string(error.what());
  }
}

template <class Call>
auto with_peers(const Call& call) {
  try {
    return call();
  } catch (const PeerError& error) {
    fail<CheckpointError>("{}.", error.what());
  }
}

}  // namespace

RankGroup::RankGroup(const std::shared_ptr<ControlPlane>& job) {
  if (!job) return;
  group_.emplace(job, "checkpoints");
  pollers_.emplace(job, "polls");
}

std::string RankGroup::combine(const std::string& purpose, const Work& work,
                               const ControlGroup::Combine& combine) {
  if (!group_) {
    std::vector results{work()};
    return combine(results);
  }
  std::exception_ptr failure;
  const std::string own = attempted(work, failure);
  const auto conclude = [&](std::vector<std::string>& texts) {
    const auto worst =
        std::ranges::max_element(texts, {}, [](const auto& text) { return text[0]; });
    if (const char mark = worst->front(); mark != result_mark) {
      return fmt::format("{}on rank {}: {}", mark, worst - texts.begin(), worst->substr(1));
    }
    for (std::string& text : texts) text.erase(0, 1);
    return attempted([&] { return combine(texts); }, failure);
  };
  const std::string outcome = with_peers([&] { return group_->exchange(purpose, own, conclude); });
  if (outcome[0] == result_mark) return outcome.substr(1);
  if (outcome[0] == damage_mark) throw CorruptionError(outcome.substr(1));
  if (failure && own[0] != damage_mark) std::rethrow_exception(failure);
  throw CheckpointError(outcome.substr(1));
}

std::string RankGroup::decide(const std::string& purpose, const Work& work) {
  return combine(purpose, [] { return ""; }, [&](const auto&) { return work(); });
}

void RankGroup::each(const std::string& purpose, const std::function<void()>& work) {
  combine(purpose, [&] { return work(), ""; }, [](const auto&) { return ""; });
}

void RankGroup::each_however_long(const std::string& purpose, const std::function<void()>& work) {
  std::exception_ptr failure;
  attempted([&] { return work(), ""; }, failure);
  regroup(true);
  each(purpose, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

void RankGroup::await(const std::string& directory, const std::function<bool()>& is_visible) const {
  if (!group_ || leads()) return;
  const ControlPlane::Seconds limit = std::min(name_cache, group_->job().member.timeout / 2);
  if (poll_until(limit, is_visible)) return;
  fail<CheckpointError>(
      "the ranks do not share {}: after {:g} s, rank {} cannot see the files that rank 0 wrote "
      "there. Use a directory or a mirror= that every node can reach, such as EFS, FSx or S3.",
      directory, limit.count(), rank());
}

Action RankGroup::step(Action wanted) {
  return with_peers([&] { return group_ ? group_->step(wanted) : wanted; });
}

bool RankGroup::poll(bool wants_stop) {
  if (!pollers_) return wants_stop;
  const std::optional<int64_t> last = with_peers(
      [&] { return pollers_->move_to(++polls_, wants_stop ? Action::Stop : Action::Continue); });
  return last && (*last <= polls_ || *last - polls_ > most_polls_apart);
}

bool RankGroup::halt() {
  return with_peers([&] { return !group_ || group_->halt(); });
}

void RankGroup::regroup(bool wait) {
  polls_ += polls_an_evaluation - polls_ % polls_an_evaluation;
  if (group_) with_peers([&] { group_->regroup(wait); });
}

void RankGroup::withdraw() {
  if (group_) group_->withdraw("an early exit");
}

}  // namespace dlrt
