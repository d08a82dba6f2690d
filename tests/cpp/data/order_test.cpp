#include "data/order.h"

#include <map>
#include <numeric>
#include <random>

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

std::vector<int64_t> indices(const Order& order, int64_t begin, int64_t end) {
  std::vector<int64_t> result;
  for (int64_t position = begin; position < end; ++position) {
    result.push_back(order.at(position).index);
  }
  return result;
}

// These values are stored format: if they change, saved runs resume on other samples.
TEST(SampleOrder, IsPinned) {
  EXPECT_THAT(indices(Order(10, 0, 0, true), 0, 10), ElementsAre(9, 8, 6, 4, 7, 2, 5, 1, 0, 3));
  EXPECT_THAT(indices(Order(5'000'000'000, 42, 3, true), 100'000'000, 100'000'003),
              ElementsAre(3955887911, 3208352981, 4027452004));
  EXPECT_EQ(Order(10, 0, 0, false).at(0).key, 0x72463cc246f9fecU);
  EXPECT_EQ(Order(10, 42, 3, true).at(7).key, 0x617f388b3ab4d1aU);
}

TEST(SampleOrder, IsAPermutationOfAnyLength) {
  std::mt19937_64 chance(0);
  std::vector<int64_t> lengths{1, 2, 3, 255, 256, 257, 1024, 1025};
  for (int i = 0; i < 40; ++i) lengths.push_back(static_cast<int64_t>(1 + chance() % 3000));
  for (const int64_t length : lengths) {
    std::vector<int64_t> seen = indices(Order(length, chance(), 2, true), 0, length);
    std::ranges::sort(seen);
    ASSERT_EQ(seen, indices(Order(length, 0, 0, false), 0, length)) << length;
    ASSERT_EQ(seen.back(), length - 1);
  }
}

TEST(SampleOrder, ReachesEveryPermutationOfASmallSetEvenly) {
  std::map<std::vector<int64_t>, int> counts;
  for (int epoch = 0; epoch < 4800; ++epoch) ++counts[indices(Order(4, 0, epoch, true), 0, 4)];
  ASSERT_EQ(counts.size(), 24);
  double chi_square = 0;
  for (const auto& [order, count] : counts) chi_square += (count - 200.0) * (count - 200.0) / 200;
  EXPECT_LT(chi_square, 49.7);  // The 99.9th percentile, for 23 degrees of freedom.
}

TEST(Slices, CoverEachPositionOnceAndPadToEqualCounts) {
  std::mt19937 chance(0);
  for (int round = 0; round < 500; ++round) {
    const auto length = static_cast<int64_t>(chance() % 60);
    LoaderOptions options{.batch_size = static_cast<int64_t>(1 + chance() % 7),
                          .drop_last = chance() % 3 == 0,
                          .pad = chance() % 2 == 0,
                          .world_size = static_cast<int64_t>(1 + chance() % 5)};
    std::vector<int64_t> positions;
    std::set<int64_t> counts;
    for (options.rank = 0; options.rank < options.world_size; ++options.rank) {
      int64_t batches = 0;
      const size_t before = positions.size();
      for (auto slice = slice_at(0, length, options); slice;
           slice = slice_at(slice->next, length, options), ++batches) {
        for (int64_t i = 0; i < slice->count; ++i) positions.push_back(slice->begin + i);
      }
      ASSERT_EQ(batches, batch_count(length, options));
      counts.insert(static_cast<int64_t>(positions.size() - before));
    }
    const int64_t ranks = options.world_size;
    const int64_t global = options.batch_size * ranks;
    const int64_t padded = options.pad ? (length + ranks - 1) / ranks * ranks : length;
    std::vector<int64_t> expected(options.drop_last ? length / global * global : padded);
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::sort(positions);
    ASSERT_EQ(positions, expected);
    ASSERT_TRUE(counts.size() == 1 || (!options.pad && !options.drop_last));
  }
}

TEST(Slices, AGlobalBatchSizeGivesTheSameBatchesOnAnyNumberOfRanks) {
  for (int64_t ranks = 1; ranks <= 7; ++ranks) {
    for (int64_t position = 0; position < 47; position += 10) {
      int64_t end = position;
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const LoaderOptions options{.rank = rank, .world_size = ranks, .global_batch_size = 10};
        const Slice slice = slice_at(position, 47, options).value_or(Slice{});
        EXPECT_EQ(slice.begin, end);
        EXPECT_GT(slice.count, 0);
        EXPECT_EQ(batch_count(47, options), 5);
        end += slice.count;
      }
      EXPECT_EQ(end, std::min<int64_t>(position + 10, 47));
    }
  }
  EXPECT_THROW(validated({.world_size = 3, .global_batch_size = 2}), std::invalid_argument);
}

}  // namespace
}  // namespace dlrt::test
