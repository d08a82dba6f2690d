#pragma once

#include "fake/control.h"
#include "helpers/helpers.h"
#include "support/device.h"

namespace dlrt::test {

/// In milliseconds: so long that the host, unless a fence stops it, gets there first.
constexpr int slow = 40;

class OnDevice : public ::testing::Test {
 public:
  void TearDown() override { fake_reset(); }

  const c10::Device device{c10::DeviceType::PrivateUse1, 0};
  const TemporaryDirectory directory;
  const Warnings warnings;
};

}  // namespace dlrt::test
