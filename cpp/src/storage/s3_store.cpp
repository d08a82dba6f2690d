#include <algorithm>

#include "storage/s3_client.h"
#include "storage/scratch.h"
#include "storage/stores.h"
#include "support/report.h"

namespace dlrt {
namespace {

class S3Store final : public Store, MemoryTransfers {
 public:
  S3Store(const std::string& bucket, const std::string& prefix)
      : Store(prefix.empty() ? "s3://" + bucket : fmt::format("s3://{}/{}", bucket, prefix)),
        bucket_(bucket),
        prefix_(prefix.empty() ? "" : prefix + "/") {}

  Objects list(const std::stop_token& stop) override {
    const S3Client::Message reply = call("list", {}, stop);
    Objects objects;
    for (const nlohmann::json& entry : reply.head)
      objects[entry.at(0)] = {entry.at(1), entry.at(2)};
    return objects;
  }

  std::optional<size_t> size_of(const std::string& key) override {
    const nlohmann::json size = call("size", {key}, {}).head;
    return size.is_null() ? std::nullopt : std::optional(size.get<size_t>());
  }

  MemoryTransfers* memory_transfers() override { return this; }

  void put_from(const std::string& key, size_t bytes, const Source& source,
                const std::stop_token& stop) override {
    try {
      call("put_stream", {key}, stop,
           {.head = {{"bytes", bytes}}, .stream_out = source, .stream_bytes = bytes});
    } catch (const std::exception&) {
      // A client that was killed has not aborted it.
      if (!stop.stop_requested())
        abort_uploads([&](const std::string& each) { return each == key; }, stop);
      throw;
    }
  }

  void read_range(const std::string& key, size_t offset, std::span<std::byte> into,
                  const std::stop_token& stop) override {
    if (!into.empty())
      call("read_range", {key}, stop,
           {.head = {{"offset", offset}, {"bytes", into.size()}}, .stream_in = into});
  }

  void put(const std::vector<Upload>& uploads, const std::stop_token& stop) override {
    Keys keys;
    S3Client::Message more{{{"are_files", nlohmann::json::array()}}};
    for (const Upload& upload : uploads) {
      keys.push_back(upload.key);
      more.head["are_files"].push_back(!upload.file.empty());
      more.blobs.push_back(upload.file.empty() ? upload.text
                                               : std::filesystem::absolute(upload.file).string());
    }
    if (!call("put", keys, stop, std::move(more)).was_repeated) return;
    abort_uploads([&](const std::string& key) { return std::ranges::count(keys, key) > 0; }, stop);
  }

  bool create(const std::string& key, const std::stop_token& stop) override {
    return call("create", {key}, stop).head;
  }

  void get(const Keys& keys, const Path& directory) override {
    if (!keys.empty()) call("get", keys, {}, {.blobs = {std::filesystem::absolute(directory)}});
  }

  std::map<std::string, std::string> read(const Keys& keys, const std::stop_token& stop) override {
    if (keys.empty()) return {};
    S3Client::Message reply = call("read", keys, stop);
    std::map<std::string, std::string> texts;
    for (size_t i = 0; i < reply.blobs.size(); ++i)
      texts[reply.head.at(i)] = std::move(reply.blobs[i]);
    return texts;
  }

  void remove(const Keys& keys, const std::stop_token& stop) override {
    if (!keys.empty()) call("remove", keys, stop);
  }

  void check_writable(const std::stop_token& stop) override {
    const Keys probe{scratch_name()};
    call("try_multipart", probe, stop);
    try {
      remove(probe, stop);
    } catch (const Unwritable&) {  // NOLINT(bugprone-empty-catch): pruning warns of that.
    }
  }

  void abort_uploads(const std::function<bool(const std::string&)>& is_own,
                     const std::stop_token& stop) override {
    const S3Client::Message unfinished = call("unfinished_uploads", {}, stop);
    Keys keys;
    S3Client::Message more;
    for (const nlohmann::json& upload : unfinished.head) {
      if (!is_own(upload.at(0))) continue;
      keys.push_back(upload.at(0));
      more.head["uploads"].push_back(upload.at(1));
    }
    if (!keys.empty()) call("abort_uploads", keys, stop, std::move(more));
  }

 private:
  S3Client::Message call(const char* operation, const Keys& keys, const std::stop_token& stop,
                         S3Client::Message request = {}) const {
    request.head.update(
        {{"operation", operation}, {"bucket", bucket_}, {"prefix", prefix_}, {"keys", keys}});
    return client_->call(request, stop);
  }

  const std::string bucket_;
  const std::string prefix_;
  /// Chosen now, since the program may set variables while another thread uploads.
  const std::shared_ptr<S3Client> client_ = S3Client::current();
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
  // Other tools tidy these away, and would then not find the run.
  for (const char* part : {"//", "/./", "/../"}) {
    require((rest + "/").find(part) == std::string::npos,
            "{} has \"{}\" in it. Choose another prefix.", url, part);
  }
  require(prefix.size() <= 700, "an S3 prefix can be at most 700 bytes long, but this one has {}",
          prefix.size());
  return std::make_unique<S3Store>(bucket, prefix);
}

const BuiltInStore s3_scheme("s3", s3_store);

}  // namespace
}  // namespace dlrt
