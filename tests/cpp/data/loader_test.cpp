#include "dlrt/loader.h"

#include <cstring>
#include <mutex>
#include <set>

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// Each sample is its own index. It remembers what was read, and can refuse one index.
struct Counting final : data::Source {
  explicit Counting(int64_t count) : length(count) {}

  int64_t size() const override { return length; }
  std::vector<data::Field> fields() const override { return {{c10::kLong, {}}}; }
  void read(std::span<const data::Sample> samples,
            std::span<std::byte* const> buffers) const override {
    const std::scoped_lock lock(mutex);
    for (size_t i = 0; i < samples.size(); ++i) {
      if (samples[i].index == broken) throw Error("sample " + std::to_string(broken) + " is bad");
      seen.insert(samples[i].index);
      std::memcpy(buffers[0] + 8 * i, &samples[i].index, 8);
    }
  }

  int64_t length;
  int64_t broken = -1;
  mutable std::mutex mutex;
  mutable std::set<int64_t> seen;
};

std::vector<int64_t> rest_of_epoch(DataLoader& loader) {
  std::vector<int64_t> all;
  for (const Batch& batch : loader) {
    const auto* first = batch[0].const_data_ptr<int64_t>();
    all.insert(all.end(), first, first + batch[0].numel());
  }
  return all;
}

TEST(Loader, BatchesDoNotDependOnTheNumberOfThreads) {
  const auto source = std::make_shared<Counting>(203);
  DataLoader plain(source, {.batch_size = 4, .shuffle = true});
  DataLoader threaded(source, {.batch_size = 4, .shuffle = true, .num_workers = 3});
  for (int epoch = 0; epoch < 5; ++epoch) EXPECT_EQ(rest_of_epoch(threaded), rest_of_epoch(plain));
}

TEST(Loader, AResumeReadsNoSampleThatItSkips) {
  const auto source = std::make_shared<Counting>(int64_t{1} << 40);
  {
    DataLoader loader(source, {.batch_size = 2, .num_workers = 2});
    loader.load_state_dict(Value::Dict{{"epoch", 0},
                                       {"position", 100'000'000},
                                       {"seed", 0},
                                       {"length", source->length},
                                       {"shuffle", false}});
    EXPECT_EQ((*loader.begin())[0][0].item<int64_t>(), 100'000'000);
  }
  EXPECT_EQ(*source->seen.begin(), 100'000'000);
  EXPECT_LE(source->seen.size(), 10);
}

TEST(Loader, ReusesBuffersThatHaveBeenLetGo) {
  DataLoader loader(std::make_shared<Counting>(500), {.num_workers = 2});
  std::set<const void*> buffers;
  std::vector<std::unique_ptr<std::array<char, 8>>> clutter;  // Takes up any memory that is freed.
  for (const Batch& batch : loader) {
    buffers.insert(batch[0].const_data_ptr());
    clutter.push_back(std::make_unique<std::array<char, 8>>());
  }
  EXPECT_LE(buffers.size(), 7);
}

TEST(Loader, AFailureComesWithItsOwnBatchAndDoesNotMoveThePosition) {
  const auto source = std::make_shared<Counting>(20);
  source->broken = 9;
  DataLoader loader(source, {.batch_size = 4, .num_workers = 2});
  EXPECT_THAT([&] { rest_of_epoch(loader); }, ThrowsMessage<Error>(HasSubstr("sample 9")));
  EXPECT_EQ(loader.position(), 8);
}

}  // namespace
}  // namespace dlrt::test
