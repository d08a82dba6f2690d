#include "dlrt/store.h"

#include <fstream>
#include <mutex>
#include <sstream>

#include "helpers/helpers.h"
#include "helpers/trainer.h"

namespace dlrt::test {
namespace {

/// A store as a user would write it, from the public header alone.
class MapStore final : public Store {
 public:
  struct Bucket {
    std::mutex mutex;
    std::map<std::string, std::string> objects;
  };

  MapStore(const std::string& url, std::shared_ptr<Bucket> bucket)
      : Store(url), bucket_(std::move(bucket)) {}

  Objects list(const std::stop_token& /*stop*/) override {
    const std::scoped_lock lock(bucket_->mutex);
    Objects all;
    for (const auto& [key, bytes] : bucket_->objects) all[key] = {bytes.size(), 1};
    return all;
  }
  void put(const std::vector<Upload>& uploads, const std::stop_token& /*stop*/) override {
    const std::scoped_lock lock(bucket_->mutex);
    for (const Upload& each : uploads) {
      std::ostringstream bytes;
      each.file.empty() ? bytes << each.text : bytes << std::ifstream(each.file).rdbuf();
      bucket_->objects[each.key] = bytes.str();
    }
  }
  bool create(const std::string& key, const std::stop_token& /*stop*/) override {
    const std::scoped_lock lock(bucket_->mutex);
    return bucket_->objects.try_emplace(key).second;
  }
  void get(const Keys& keys, const std::filesystem::path& directory) override {
    for (const auto& [key, bytes] : read(keys, {})) {
      std::filesystem::create_directories((directory / key).parent_path());
      std::ofstream(directory / key) << bytes;
    }
  }
  std::map<std::string, std::string> read(const Keys& keys,
                                          const std::stop_token& /*stop*/) override {
    const std::scoped_lock lock(bucket_->mutex);
    std::map<std::string, std::string> found;
    for (const std::string& key : keys) {
      if (bucket_->objects.contains(key)) found[key] = bucket_->objects[key];
    }
    return found;
  }
  void remove(const Keys& keys, const std::stop_token& /*stop*/) override {
    const std::scoped_lock lock(bucket_->mutex);
    for (const std::string& key : keys) bucket_->objects.erase(key);
  }

 private:
  std::shared_ptr<Bucket> bucket_;
};

TEST(OwnStore, ServesAsAMirrorFromWhichAnotherDiskResumes) {
  const auto bucket = std::make_shared<MapStore::Bucket>();
  register_store(
      "map", [bucket](const std::string& url) { return std::make_unique<MapStore>(url, bucket); });
  const CheckpointOptions options{.retention = {.keep_last = 1}, .mirror = "map://runs/a"};
  for (const int64_t step : {0, 1, 2}) {
    const TemporaryDirectory disk;
    const Trainer trainer;
    CheckpointManager checkpoints(disk.path, trainer.state(), options);
    EXPECT_EQ(checkpoints.restore(), step);
    EXPECT_TRUE(trainer.is_wholly_at(step));
    trainer.train(checkpoints, step + 1);
    checkpoints.step();
    checkpoints.finish();
    EXPECT_THAT(checkpoints.steps(), ElementsAre(step + 1));
  }
  EXPECT_EQ(load("map://runs/a").at("step").as<int64_t>(), 3);
}

TEST(OwnStore, AnUnknownSchemeIsRefused) {
  EXPECT_THAT([] { load("nothing://runs/a"); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("unsupported URL scheme")));
  EXPECT_THROW(register_store("map://", {}), std::invalid_argument);
}

}  // namespace
}  // namespace dlrt::test
