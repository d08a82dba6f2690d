#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "dlrt/error.h"

namespace dlrt::test {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    std::string name = std::filesystem::temp_directory_path() / "dlrt-test-XXXXXX";
    path = mkdtemp(name.data());
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((path / file).parent_path());
    std::ofstream(path / file) << text;
  }

  std::filesystem::path path;
};

/// Collects warnings while it lives. Read `seen` only when no other thread is working.
class Warnings {
 public:
  Warnings() : previous_(set_warning_handler([this](const auto& text) { seen.push_back(text); })) {}
  Warnings(const Warnings&) = delete;
  ~Warnings() { set_warning_handler(previous_); }

  std::vector<std::string> seen;

 private:
  WarningHandler previous_;
};

}  // namespace dlrt::test
