#include "checkpoint/format/manifest.h"

#include <ATen/ops/arange.h>

#include <nlohmann/json.hpp>
#include <random>

#include "helpers/helpers.h"
#include "helpers/trainer.h"
#include "support/hash.h"

namespace dlrt::test {
namespace {

using nlohmann::json;

/// A real checkpoint, whose manifest a test rewrites with a valid checksum.
class ForgedManifest : public ::testing::Test {
 protected:
  ForgedManifest() {
    const auto holder = std::make_shared<Holder>(at::arange(12, at::kInt).view({3, 4}));
    const SaveHandle saved = CheckpointManager(directory.path, {{"x", holder}}).save(1);
    checkpoint = saved.path();
    body = json::parse(std::ifstream(checkpoint / manifest_name))["checkpoint"];
  }

  Value read_with(const std::string& text) const {
    std::ofstream(checkpoint / manifest_name) << seal_manifest(text);
    return read_checkpoint(directory.path).at("state").at("x");
  }

  void expect_refusal(const char* pointer, const json& value, const char* reason) const {
    json forged = body;
    forged[json::json_pointer(pointer)] = value;
    EXPECT_THAT([&] { read_with(forged.dump()); },
                ThrowsMessage<CorruptionError>(HasSubstr(reason)))
        << pointer << " = " << value;
  }

  TemporaryDirectory directory;
  Path checkpoint;
  json body;
};

TEST_F(ForgedManifest, APathThatLeavesTheDirectoryIsRefused) {
  for (const char* path : {"../state.safetensors", "/etc/passwd", "/a.safetensors", "",
                           "blobs/../../a.safetensors", "a/b.safetensors", "manifest.json"}) {
    expect_refusal("/files/0/path", path, "outside the checkpoint");
  }
  expect_refusal("/parent", "../elsewhere", "parent");
}

TEST_F(ForgedManifest, AbsurdSizesAreRefusedBeforeAnyMemoryIsTaken) {
  expect_refusal("/tensors/0/shape", {1LL << 40, 1LL << 40}, "impossibly large");
  expect_refusal("/tensors/0/shape", {0, 1LL << 62}, "impossibly large");
  expect_refusal("/tensors/0/shape", {3, 1LL << 40}, "do not cover it exactly");
  expect_refusal("/tensors/0/shape", {-3, -4}, "negative");
  expect_refusal("/tensors/0/chunks/0/begin", 1LL << 62, "outside its file");
  expect_refusal("/tensors/0/chunks/0/bytes", ~0ULL, "integer");
  expect_refusal("/tensors/0/dim_order", {1, 1}, "dim_order");
  expect_refusal("/tensors/-", body["tensors"][0], "overlap");

  json& tensor = body["tensors"][0];
  tensor["shape"] = tensor["chunks"][0]["shape"] = {1LL << 25, 1LL << 25};
  tensor["chunks"][0]["bytes"] = 1LL << 52;
  expect_refusal("/files/0/bytes", 1LL << 53, "should have");
}

TEST_F(ForgedManifest, DeepNestingIsRefused) {
  EXPECT_THAT([&] { read_with(std::string(5'000'000, '[')); },
              ThrowsMessage<CorruptionError>(HasSubstr("nested too deeply")));
}

TEST_F(ForgedManifest, ALaterVersionAsksForAnUpgradeAndIsNotDamage) {
  body["version"] = format_version + 1;
  const auto is_not_damage = ::testing::Not(::testing::Throws<CorruptionError>());
  EXPECT_THAT([&] { read_with(body.dump()); },
              AllOf(ThrowsMessage<CheckpointError>(HasSubstr("Upgrade dlrt")), is_not_damage));
}

TEST_F(ForgedManifest, ATensorMayBeShardsInASharedFile) {
  // The same twelve numbers, now read as a left and a right half.
  std::filesystem::create_directory(directory.path / "blobs");
  std::filesystem::rename(checkpoint / "state.safetensors", directory.path / "blobs/a.safetensors");
  body["files"][0]["path"] = "blobs/a.safetensors";
  const at::Tensor numbers = at::arange(12, at::kInt);
  json& chunks = body["tensors"][0]["chunks"] = json::array();
  for (const int64_t half : {1, 0}) {
    const auto* data = static_cast<const std::byte*>(numbers.const_data_ptr()) + 24 * half;
    chunks.push_back({{"file", 0},
                      {"begin", 4096 + 24 * half},
                      {"bytes", 24},
                      {"offset", {0, 2 * half}},
                      {"shape", {3, 2}},
                      {"xxh3", hash_of({data, 24})}});
  }
  const at::Tensor expected = numbers.view({2, 3, 2}).permute({1, 0, 2}).reshape({3, 4});
  EXPECT_THAT(differences(read_with(body.dump()), expected), IsEmpty());
  expect_refusal("/tensors/0/chunks/0/offset", {0, 0}, "do not cover it exactly");
}

TEST_F(ForgedManifest, AnyOneFieldMayHoldAnythingWithoutACrash) {
  const json values = json::parse(
      R"([null, true, -1, 0, 1, 4097, 9223372036854775807, 1e300, "", [], [0], {}, {"tensor": [9]}])");
  const json leaves = body.flatten();
  int refused = 0;
  for (const auto& [leaf, original] : leaves.items()) {
    for (const json::json_pointer& place :
         {json::json_pointer(leaf), json::json_pointer(leaf).parent_pointer()}) {
      for (const json& value : values) {
        json forged = body;
        forged[place] = value;
        try {
          read_with(forged.dump());
        } catch (const Error&) {
          ++refused;
        }
      }
    }
  }
  EXPECT_GT(refused, 500);
}

TEST(Hash, IsXxh3With128Bits) {
  EXPECT_EQ(hash_of(""), "99aa06d3014798d86001c324468d497f");
}

}  // namespace
}  // namespace dlrt::test
