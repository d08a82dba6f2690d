#include "distributed/stragglers.h"

#include <gmock/gmock.h>

#include <functional>
#include <random>

namespace dlrt::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

/// The ranks that are named in ten minutes, if each is behind at a moment with its own chance.
std::vector<int> named_stragglers(int ranks, unsigned seed,
                                  const std::function<double(int rank, int moment)>& chance) {
  std::mt19937 random(seed);
  StragglerFinder finder(ranks);
  std::vector<int> named;
  for (int moment = 0; moment < 12'800; ++moment) {
    std::vector<int64_t> positions(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      positions[rank] = std::bernoulli_distribution(chance(rank, moment))(random) ? 0 : 1;
    for (const auto& each : finder.add(positions, moment / 4)) named.push_back(each.rank);
  }
  return named;
}

TEST(Stragglers, TheRanksBehindAreThoseWithTheLeastUnlessAllAreLevel) {
  EXPECT_THAT(ranks_behind(std::vector<int64_t>{5, 4, 6, 4}), ElementsAre(1, 3));
  EXPECT_THAT(ranks_behind(std::vector<int64_t>{5, 5}), IsEmpty());
}

TEST(Stragglers, OneThatIsSteadilyALittleSlowerIsNamedOnce) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    EXPECT_THAT(named_stragglers(8, seed, [](int rank, int) { return rank == 5 ? 0.25 : 0.1; }),
                ElementsAre(5));
  }
}

TEST(Stragglers, JitterAndOneLongPauseNameNone) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    EXPECT_THAT(named_stragglers(2, seed, [](int, int) { return 0.5; }), IsEmpty());
    const auto pause = [](int rank, int moment) { return rank == 0 && moment / 400 == 5 ? 1 : 0; };
    EXPECT_THAT(named_stragglers(4, seed, pause), IsEmpty());
  }
}

}  // namespace
}  // namespace dlrt::test
