#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <span>
#include <sstream>

#include "storage/stores.h"
#include "support/process.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// The most that one request deletes. A command line holds as many with ease.
constexpr size_t keys_a_call = 1000;

template <class Call>
void in_batches(std::span<const std::string> keys, const Call& call) {
  for (size_t at = 0; at < keys.size(); at += keys_a_call) {
    call(keys.subspan(at, std::min(keys_a_call, keys.size() - at)));
  }
}

int64_t nanoseconds_of(const std::string& utc) {
  std::tm parts{};
  return strptime(utc.c_str(), "%Y-%m-%dT%H:%M:%S", &parts) != nullptr
             ? timegm(&parts) * 1'000'000'000
             : 0;
}

std::string_view advice_on(std::string_view errors) {
  constexpr std::pair<const char*, const char*> remedies[] = {
      {"--if-none-match",
       "Update the AWS CLI: dlrt needs S3 conditional writes, which were added in 2024."},
      {"locate credentials", "Give the instance an IAM role, or set AWS_PROFILE."},
      {"NoSuchBucket", "Check the bucket's name, or create it with `aws s3 mb`."},
      {"AccessDenied",
       "The role needs s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject and "
       "s3:AbortMultipartUpload."},
      {"connect", "Check the network, the region and AWS_ENDPOINT_URL."}};
  for (const auto& [sign, remedy] : remedies) {
    if (errors.find(sign) != std::string_view::npos) return remedy;
  }
  return "Check that `aws s3 ls` works on this location.";
}

/// Every value is joined to its option, so that none can be taken for an option itself.
class S3Store final : public Store {
 public:
  S3Store(const std::string& bucket, const std::string& prefix)
      : Store(prefix.empty() ? "s3://" + bucket : fmt::format("s3://{}/{}", bucket, prefix)),
        bucket_option_("--bucket=" + bucket),
        lead_(prefix.empty() ? "" : prefix + "/") {}

  Objects list(const std::stop_token& stop) override {
    const nlohmann::json found = ask(
        {"list-objects-v2", "--prefix=" + lead_, "--query=Contents[].[Key, Size, LastModified]"},
        stop);
    Objects objects;
    for (const nlohmann::json& entry : found) {
      objects[entry.at(0).get<std::string>().substr(lead_.size())] = {entry.at(1),
                                                                      nanoseconds_of(entry.at(2))};
    }
    return objects;
  }

  /// Through a tree of links, so that one call takes any files to any keys.
  void put(const std::vector<Upload>& uploads, const std::stop_token& stop) override {
    const TemporaryDirectory tree;
    for (const Upload& upload : uploads) {
      const Path path = tree.path / upload.key;
      std::filesystem::create_directories(path.parent_path());
      if (upload.file.empty()) {
        write_text(*disk_, path, upload.text);
      } else {
        std::filesystem::create_symlink(upload.file, path);
      }
    }
    std::istringstream report(
        call({"s3", "cp", "--recursive", "--no-progress", tree.path, location + "/"}, stop));
    size_t arrived = 0;
    for (std::string line; std::getline(report, line);) arrived += line.starts_with("upload: ");
    if (arrived < uploads.size()) fail_silent_loss(uploads.size() - arrived);
  }

  bool create(const std::string& key) override {
    try {
      ask({"put-object", "--key=" + lead_ + key, "--if-none-match=*"}, {});
      return true;
    } catch (const CheckpointError& error) {
      const std::string_view text = error.what();
      if (text.find("(PreconditionFailed)") == std::string_view::npos &&
          text.find("(ConditionalRequestConflict)") == std::string_view::npos) {
        throw;
      }
      return false;
    }
  }

  void get(const Keys& keys, const Path& directory) override { download(keys, directory, {}); }

  std::map<std::string, std::string> read(const Keys& keys, const std::stop_token& stop) override {
    const TemporaryDirectory scratch;
    download(keys, scratch.path, stop);
    return directory_store(disk_, scratch.path, {})->read(keys, stop);
  }

  void remove(const Keys& keys, const std::stop_token& stop) override {
    in_batches(keys, [&](std::span<const std::string> batch) {
      nlohmann::json request{{"Quiet", true}};
      for (const std::string& key : batch) request["Objects"].push_back({{"Key", lead_ + key}});
      const TemporaryDirectory scratch;
      const Path file = scratch.path / "request.json";
      write_text(*disk_, file, request.dump(-1, ' ', /*ensure_ascii=*/true));
      const nlohmann::json refused =
          ask({"delete-objects", "--delete=file://" + file.string(), "--query=Errors[0]"}, stop);
      if (!refused.is_null())
        fail<CheckpointError>("{}. {}", refused.dump(), advice_on(refused.dump()));
    });
  }

 private:
  void download(const Keys& keys, const Path& directory, const std::stop_token& stop) {
    in_batches(keys, [&](std::span<const std::string> batch) {
      std::vector<std::string> words{"s3",           "cp",      "--recursive", "--only-show-errors",
                                     location + "/", directory, "--exclude=*"};
      for (const std::string& key : batch) words.push_back("--include=" + key);
      call(std::move(words), stop);
    });
    Keys lacking = keys;
    std::erase_if(lacking, [&](const std::string& key) { return disk_->exists(directory / key); });
    if (lacking.empty()) return;
    const Objects objects = list(stop);
    std::erase_if(lacking, [&](const std::string& key) { return !objects.contains(key); });
    if (!lacking.empty()) fail_silent_loss(lacking.size());
  }

  /// `aws s3 cp` 2.36 says nothing and ends with code 0 when a transfer's connection is closed.
  [[noreturn]] static void fail_silent_loss(size_t count) {
    fail<CheckpointError>(
        "`aws s3 cp` did not copy {} file(s), which happens when a connection breaks. Check the "
        "network.",
        count);
  }

  nlohmann::json ask(std::vector<std::string> words, const std::stop_token& stop) const {
    words.insert(words.begin(), "s3api");
    words.insert(words.end(), {bucket_option_, "--output=json"});
    const std::string output = call(std::move(words), stop);
    return output.empty() ? nlohmann::json() : nlohmann::json::parse(output);
  }

  std::string call(std::vector<std::string> words, const std::stop_token& stop) const {
    words.insert(words.begin(), "aws");
    ProgramResult result;
    try {
      result = run_program(words, variables_, stop);
    } catch (const std::system_error& error) {
      fail<Unwritable>("cannot run the AWS CLI ({}). Install it, and put `aws` on the PATH.",
                       error.what());
    }
    if (result.code == 0) return std::move(result.output);
    std::string_view said = result.errors;
    said = said.substr(0, said.find_last_not_of(" .\r\n") + 1);
    const std::string message =
        fmt::format("`aws {} {}` ended with code {}: {:.600}. {}", words[1], words[2], result.code,
                    said.substr(said.rfind('\n') + 1), advice_on(said));
    for (const char* lasting : {"--if-none-match", "NoSuchBucket", "AccessDenied"}) {
      if (said.find(lasting) != std::string_view::npos) throw Unwritable(message);
    }
    throw CheckpointError(message);
  }

  const std::string bucket_option_;
  const std::string lead_;
  const std::shared_ptr<FileSystem> disk_ = local_file_system();
  /// A copy, since the program may set variables while another thread uploads.
  const std::vector<std::string> variables_ = current_variables();
};

std::unique_ptr<Store> s3_store(const std::string& url) {
  const std::string rest = url.substr(std::string_view("s3://").size());
  const std::string bucket = rest.substr(0, rest.find('/'));
  const std::string prefix = rest.substr(std::min(bucket.size() + 1, rest.size()));
  const auto suits_a_bucket = [](unsigned char c) {
    return std::isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  require(!bucket.empty() && std::ranges::all_of(bucket, suits_a_bucket),
          "{} has no valid bucket name. Write it as s3://bucket/prefix.", url);
  // The AWS CLI would read these as a pattern, or tidy them away.
  for (const char* part : {"[", "//", "/./", "/../"}) {
    require((rest + "/").find(part) == std::string::npos,
            "{} has \"{}\" in it, which the AWS CLI misreads. Choose another prefix.", url, part);
  }
  require(prefix.size() <= 700, "an S3 prefix can be at most 700 bytes long, but this one has {}",
          prefix.size());
  return std::make_unique<S3Store>(bucket, prefix);
}

const BuiltInStore s3_scheme("s3", s3_store);

}  // namespace
}  // namespace dlrt
