#include "distributed/agreement.h"

#include <deque>
#include <queue>
#include <random>

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// One run in simulated time, whose ranks use their `Agreement`s as a checkpoint manager does.
class Simulation {
 public:
  enum class End { None, Finished, Stopped, Halted };

  struct Rank {
    Agreement agreement;
    double pace = 1;
    int steps = 0;
    std::vector<int> saves;  ///< Twice the step; one more for an evaluation's.
    bool noticed = false;
    bool in_collective = false;
    End end = End::None;
    std::function<bool()> until;  ///< While it is blocked.
    std::function<void()> then;
    std::array<double, 2> last_arrival{};  ///< Of its messages to rank 0, and from it.
  };

  Simulation(int size, uint64_t seed) : regroups(seed % 4 != 0), chance_(seed) {
    for (int rank = 0; rank < size; ++rank) {
      const auto to_hub = [this, rank](const auto& message) { send(rank, 0, message); };
      const auto to_all = [this, size](const auto& message) {
        for (int each = 0; each < size; ++each) send(0, each, message);
      };
      ranks.push_back({Agreement(size, to_hub, to_all), between(0.7, 1.3)});
      after(between(0, 1), [this, rank] { train(rank); });
    }
    while (!events_.empty()) {
      const auto [time, index] = events_.top();
      events_.pop();
      now_ = -time;
      actions_[-index]();
    }
  }

  std::deque<Rank> ranks;
  const bool regroups;  ///< After an evaluation. Not one that a script leaves by an exception.
  static constexpr int last_step = 8;

 private:
  double between(double low, double high) {
    return std::uniform_real_distribution(low, high)(chance_);
  }

  void after(double delay, std::function<void()> action) {
    events_.emplace(-(now_ + delay), -std::ssize(actions_));
    actions_.push_back(std::move(action));
  }

  void send(int from, int to, const Agreement::Message& message) {
    double& last = to == 0 ? ranks[from].last_arrival[0] : ranks[to].last_arrival[1];
    last = std::max(last + 1e-9, now_ + between(0, latency_));
    after(last - now_, [=, this] {
      ranks[to].agreement.receive(from, message);
      wake(to);
    });
  }

  void block(int rank, std::function<bool()> until, std::function<void()> then) {
    ranks[rank].until = std::move(until);
    ranks[rank].then = std::move(then);
    wake(rank);
  }

  void wake(int index) {
    Rank& rank = ranks[index];
    if (!rank.until) return;
    if (rank.agreement.halted_by()) {
      rank.end = End::Halted;
      rank.until = nullptr;
    } else if (rank.until()) {
      rank.until = nullptr;
      after(0, std::move(rank.then));
    }
  }

  /// Counts a rank in at a collective or a commit.
  void arrive(int place) {
    if (++arrivals_[place] < std::ssize(ranks)) return;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) wake(rank);
  }
  void await_all(int rank, int place, std::function<void()> then) {
    block(rank, [=, this] { return arrivals_[place] == std::ssize(ranks); }, std::move(then));
  }

  void save(int rank, int number) {
    ranks[rank].saves.push_back(number);
    arrive(number);
  }

  void tick(int index, const std::function<void(Action)>& then) {
    Rank& rank = ranks[index];
    const bool clock = index == 0 && between(0, 1) < 0.3;
    rank.agreement.request(rank.noticed ? Action::Stop : clock ? Action::Save : Action::Continue);
    // With no time between the two, as under the job's lock.
    block(
        index,
        [=, &rank, this] {
          if (rank.agreement.frozen()) return false;
          after(0, [then, action = rank.agreement.step()] { then(action); });
          return true;
        },
        [] {});
  }

  void stop(int rank) {
    await_all(rank, ranks[rank].saves.back(), [=, this] { ranks[rank].end = End::Stopped; });
  }

  void train(int index) {
    Rank& rank = ranks[index];
    const int step = ++rank.steps;
    if (index == noticed_rank_ && step == notice_step_)
      after(between(0, 6), [this] { give_notice(); });
    const auto end_step = [=, &rank, this] {
      tick(index, [=, this](Action action) {
        if (action != Action::Continue || step == last_step) save(index, 2 * step);
        if (action == Action::Stop && step != last_step) return stop(index);
        return step % 4 == 0 ? evaluate(index) : train(index);
      });
    };
    const auto compute = [=, &rank, this] { after(rank.pace * between(0.5, 1.5), end_step); };
    if (!in_lockstep_) return compute();
    arrive(-step);
    rank.in_collective = true;
    await_all(index, -step, [compute, &rank] {
      rank.in_collective = false;
      compute();
    });
  }

  void evaluate(int index) {
    tick(index, [=, this](Action action) {
      save(index, 2 * ranks[index].steps + 1);
      if (action == Action::Stop && ranks[index].steps != last_step) return stop(index);
      poll(index, polls_ ? static_cast<int>(between(0, 4)) : 0);
    });
  }

  void poll(int index, int batches) {
    Rank& rank = ranks[index];
    if (batches > 0 && rank.noticed) {
      return await_all(index, rank.saves.back(), [=, &rank, this] {
        rank.agreement.halt();
        block(index, [] { return false; }, nullptr);
      });
    }
    if (batches > 0) return after(between(0, 2), [=, this] { poll(index, batches - 1); });
    const int place = 100 + rank.steps;
    arrive(place);
    if (!regroups) return go_on(index);
    await_all(index, place, [=, this] { go_on(index); });
  }

  void go_on(int index) {
    if (ranks[index].steps < last_step) return train(index);
    arrive(0);
    await_all(index, 0, [=, this] { ranks[index].end = End::Finished; });
  }

  void give_notice() {
    for (Rank& rank : ranks) after(between(0, 2 * latency_), [&rank] { rank.noticed = true; });
  }

  std::mt19937_64 chance_;
  double latency_ = std::pow(10, between(-2, 0.5));  ///< A step takes about 1.
  bool in_lockstep_ = between(0, 1) < 0.5;
  bool polls_ = between(0, 1) < 0.7;
  int notice_step_ = last_step - static_cast<int>(between(0, 7));
  int noticed_rank_ = 1;
  double now_ = 0;
  std::priority_queue<std::pair<double, ptrdiff_t>> events_;
  std::deque<std::function<void()>> actions_;
  std::map<int, int> arrivals_;
};

void check_schedules(int size, int runs) {
  using End = Simulation::End;
  std::map<End, int> ends;
  for (int seed = 0; seed < runs; ++seed) {
    const Simulation run(size, seed);
    const Simulation::Rank& first = run.ranks.front();
    ASSERT_NE(first.end, End::None) << "a hang, from seed " << seed;
    ++ends[first.end];
    // After a halt, a rank that was ahead has begun saves that will never be committed.
    const auto& committed = run.ranks[first.agreement.halted_by().value_or(0)].saves;
    for (const Simulation::Rank& rank : run.ranks) {
      ASSERT_EQ(rank.end, first.end) << "from seed " << seed;
      ASSERT_FALSE(run.regroups && rank.in_collective) << "stuck, from seed " << seed;
      std::vector<int> saves = rank.saves;
      if (rank.end == End::Halted) saves.resize(committed.size());
      ASSERT_EQ(saves, committed) << "a split, from seed " << seed;
    }
  }
  for (const End end : {End::Finished, End::Stopped, End::Halted}) EXPECT_GT(ends[end], runs / 20);
}

TEST(Agreement, NeverSplitsOrHangsAmong64Ranks) {
  check_schedules(64, 1000);
}

TEST(Agreement, NeverSplitsOrHangsAmongThreeRanks) {
  check_schedules(3, 300);
}

}  // namespace
}  // namespace dlrt::test
