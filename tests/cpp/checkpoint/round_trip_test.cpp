#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>
#include <random>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/tensor_bytes.h"
#include "helpers/helpers.h"
#include "helpers/trainer.h"

namespace dlrt::test {
namespace {

/// Random bytes of any type and shape: dense, permuted, or with gaps between the elements.
at::Tensor random_tensor(std::mt19937& chance) {
  std::vector<int64_t> shape(chance() % 4);
  for (int64_t& size : shape) size = static_cast<int64_t>(chance() % 23);
  const c10::ScalarType dtype = stored_types[chance() % stored_types.size()].dtype;
  at::Tensor tensor = at::empty(shape, dtype);
  auto* bytes = static_cast<uint8_t*>(tensor.mutable_data_ptr());
  std::generate_n(bytes, tensor.nbytes(),
                  [&] { return chance() % (dtype == c10::kBool ? 2 : 120); });
  std::vector<int64_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (chance() % 2 == 0) std::ranges::shuffle(order, chance);
  tensor = tensor.permute(order);
  return !shape.empty() && chance() % 4 == 0 ? tensor.slice(-1, 1, std::nullopt, 2) : tensor;
}

TEST(RoundTrip, AnyTensorsComeBackWithAnyBudgetBothInPlaceAndNew) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 chance(seed);
    Value::List tensors;
    Value::List blanks;
    for (size_t count = chance() % 12; count > 0; --count) {
      tensors.emplace_back(random_tensor(chance));
      blanks.emplace_back(at::zeros_like(tensors.back().as<at::Tensor>()));
    }
    const auto budget = [&] { return CheckpointOptions{.staging_bytes = 4096 << (chance() % 9)}; };
    const TemporaryDirectory directory;
    CheckpointManager(directory.path, {{"x", std::make_shared<Holder>(tensors)}}, budget())
        .save()
        .wait();

    const auto in_place = std::make_shared<Holder>(blanks, Stateful::Role::InPlace);
    CheckpointManager(directory.path, {{"x", in_place}}, budget()).restore();
    EXPECT_THAT(differences(tensors, blanks), IsEmpty());

    const auto fresh = std::make_shared<Holder>(Value());
    CheckpointManager(directory.path, {{"x", fresh}}, budget()).restore();
    EXPECT_THAT(differences(tensors, fresh->value), IsEmpty());
  }
}

TEST(RoundTrip, PlainValuesKeepTheirBits) {
  const double infinity = std::numeric_limits<double>::infinity();
  const Value tree = Value::Dict{
      {1, Value::List{0.1, -0.0, 1.0, 5e-324, infinity, -infinity, std::nan("7"), 1}},
      {"", Value::List{std::numeric_limits<int64_t>::min(), true, Value(), "\"\\ é [{"}},
      {Value::Tagged{"tuple", {1, 2}}, Value::Dict{}}};
  const TemporaryDirectory directory;
  CheckpointManager(directory.path, {{"x", std::make_shared<Holder>(tree)}}).save(3).wait();
  const Value expected = Value::Dict{{"step", 3}, {"state", Value::Dict{{"x", tree}}}};
  EXPECT_THAT(differences(read_checkpoint(directory.path), expected), IsEmpty());
}

TEST(RoundTrip, WithASmallBudgetDamageStillChangesNothing) {
  const TemporaryDirectory directory;
  const Trainer saved;
  CheckpointManager writer(directory.path, saved.state());
  saved.train(writer, 4);
  const SaveHandle handle = writer.save(4);
  handle.wait();
  std::fstream file(handle.path() / "optimizer.safetensors");
  file.seekp(-1, std::ios::end).put('x').flush();

  const Trainer trainer;
  CheckpointManager reader(directory.path, trainer.state(), {.staging_bytes = 4096});
  EXPECT_THAT([&] { reader.restore(); }, ThrowsMessage<CheckpointError>(HasSubstr("checksum")));
  EXPECT_TRUE(trainer.is_wholly_at(0));
}

TEST(Differences, NameEachPlaceAndSeeEveryBit) {
  const at::Tensor zeros = at::zeros({4}, at::kFloat);
  const Value a = Value::Dict{{"t", zeros}, {"n", 1}, {"z", 0.0}, {"a", 1}};
  const Value b = Value::Dict{{"n", 1.0}, {"t", zeros.neg()}, {"z", -0.0}, {"b", 1}};
  EXPECT_THAT(differences(a, b),
              ElementsAre("t: 4 of 4 elements differ", HasSubstr("n: 1 vs. 1."), HasSubstr("z: "),
                          "a: in one state only", "b: in one state only"));
}

TEST(Finiteness, NanAndInfinityCountButAMasksMinusInfinityDoesNot) {
  for (const c10::ScalarType dtype : {c10::kFloat, c10::kDouble, c10::kHalf, c10::kBFloat16}) {
    const auto found = [&](double value) {
      const at::Tensor tensor = at::zeros({101}, dtype);
      tensor[100].fill_(value);
      return has_nonfinite(dtype, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
    };
    EXPECT_TRUE(found(NAN) && found(-NAN) && found(INFINITY)) << dtype;
    EXPECT_FALSE(found(-INFINITY) || found(65504) || found(-65504)) << dtype;
  }
}

}  // namespace
}  // namespace dlrt::test
