#include "distributed/rendezvous.h"

#include <thread>

#include "distributed/control_plane.h"
#include "distributed/wire.h"
#include "support/hash.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

constexpr const char* prefix_key = "dlrt/prefix";
constexpr const char* no_prefix = "-";
constexpr ControlPlane::Seconds last_word{2};

/// Returns whether it came true in time. Polls ever more slowly, to spare the store.
std::string arrival_key(const std::string& prefix, int rank) {
  return fmt::format("{}/arrival/{}", prefix, rank);
}

Admission preside(KvStore& kv_store, const Rendezvous& rendezvous) {
  const std::string prefix = "dlrt/" + random_token();
  kv_store.set({{prefix_key, prefix}});
  std::vector<int> absent;
  const auto gather_ranks = [&] {
    absent.clear();
    for (int rank = 1; rank < rendezvous.size; ++rank) {
      if (!kv_store.has(arrival_key(prefix, rank))) absent.push_back(rank);
    }
    return absent.empty();
  };
  const auto start = ControlPlane::Clock::now();
  bool complete = false;
  poll_until(rendezvous.timeout, [&] {
    complete = kv_store.add(prefix + "/arrivals", 0) >= rendezvous.size - 1 && gather_ranks();
    return complete || kv_store.has(prefix + "/impatient");
  });
  complete = complete || gather_ranks();
  kv_store.set({{prefix_key, no_prefix}});  // Erased, it could leave a `get` waiting for ever.

  std::vector<std::string> keys;
  for (int rank = 1; rank < rendezvous.size; ++rank) {
    if (!std::ranges::binary_search(absent, rank)) keys.push_back(arrival_key(prefix, rank));
  }
  std::vector<std::string> tokens;
  std::vector<std::string> facts{rendezvous.facts};
  for (const std::string& arrival : kv_store.get(keys)) {
    const Fields fields = unpack(arrival);
    tokens.push_back(fields.at(0));
    facts.push_back(fields.at(1));
  }
  const auto reply = [&](const char* verdict, const std::function<std::string(size_t)>& text) {
    KvStore::Entries entries;
    for (size_t i = 0; i < tokens.size(); ++i) {
      entries.emplace_back(prefix + "/" + tokens[i], packed(verdict, text(i + 1)));
    }
    kv_store.set(entries);
  };

  try {
    if (!complete) {
      fail<PeerError>(
          "{} of {} did not join within {:.0f} s. Check their output for an earlier error, and "
          "check that every rank makes this call. If they are just slow, give dlrt.init() a longer "
          "timeout.",
          name_ranks(absent), rendezvous.size,
          ControlPlane::Seconds(ControlPlane::Clock::now() - start).count());
    }
    const std::vector<std::string> answers = rendezvous.judge(facts);
    reply("admitted", [&](size_t rank) { return answers[rank]; });
    return {prefix, answers[0]};
  } catch (const Error& error) {
    reply("refused", [&](size_t) { return error.what(); });
    // The store may end with this process.
    poll_until(last_word, [&] { return kv_store.add(prefix + "/told", 0) >= std::ssize(tokens); });
    throw;
  }
}

Admission attend(KvStore& kv_store, const Rendezvous& rendezvous) {
  const std::string token = random_token();
  std::string prefix;
  const auto is_answered = [&] {
    if (!prefix.empty() && kv_store.has(prefix + "/" + token)) return true;
    if (!kv_store.has(prefix_key)) return false;
    if (const std::string now = kv_store.get({prefix_key}).front();
        now != prefix && now != no_prefix) {
      prefix = now;
      kv_store.set({{arrival_key(prefix, rendezvous.rank), packed(token, rendezvous.facts)}});
      kv_store.add(prefix + "/arrivals", 1);
    }
    return false;
  };
  if (!poll_until(rendezvous.timeout, is_answered)) {
    if (!prefix.empty()) kv_store.set({{prefix + "/impatient", "1"}});
    if (!poll_until(last_word, is_answered)) {
      fail<PeerError>(
          "rank 0 did not join within {:g} s, or it expects fewer than {} ranks. Check its output "
          "for an earlier error. If it is just slow, give dlrt.init() a longer timeout.",
          rendezvous.timeout.count(), rendezvous.size);
    }
  }
  const Fields reply = unpack(kv_store.get({prefix + "/" + token}).front());
  kv_store.erase(prefix + "/" + token);
  kv_store.erase(arrival_key(prefix, rendezvous.rank));
  if (reply.at(0) == "admitted") return {prefix, reply.at(1)};
  kv_store.add(prefix + "/told", 1);
  fail<PeerError>("{}", reply.at(1));
}

}  // namespace

Admission join_rendezvous(KvStore& kv_store, const Rendezvous& rendezvous) {
  return rendezvous.rank == 0 ? preside(kv_store, rendezvous) : attend(kv_store, rendezvous);
}

}  // namespace dlrt
