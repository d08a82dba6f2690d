#include "storage/s3_objects.h"

#include "support/report.h"

namespace dlrt {
namespace {

nlohmann::json request_at(const std::string& url, const char* operation) {
  constexpr std::string_view scheme = "s3://";
  const size_t slash = url.find('/', scheme.size());
  require(url.starts_with(scheme) && slash != std::string::npos && slash > scheme.size(),
          "{} is not a local path, or like s3://bucket/prefix. Copy the files here, or mount them.",
          url);
  return {{"operation", operation},
          {"bucket", url.substr(scheme.size(), slash - scheme.size())},
          {"prefix", url.substr(slash + 1)}};
}

}  // namespace

std::vector<S3Object> S3Objects::list(const std::string& folder, bool is_deep,
                                      const std::stop_token& stop) const {
  S3Client::Message request{request_at(folder, "list_versions")};
  request.head["is_deep"] = is_deep;
  const S3Client::Message reply = client_->call(request, stop);
  std::vector<S3Object> objects;
  for (const nlohmann::json& entry : reply.head)
    objects.push_back({folder + entry.at(0).get<std::string>(), entry.at(1), entry.at(2)});
  return objects;
}

void S3Objects::read(const S3Object& object, uint64_t offset, std::span<char> into,
                     const std::stop_token& stop) const {
  S3Client::Message request{.head = request_at(object.url, "read_version"),
                            .stream_in = std::as_writable_bytes(into)};
  request.head.update({{"offset", offset}, {"bytes", into.size()}, {"etag", object.etag}});
  if (!into.empty()) client_->call(request, stop);
}

}  // namespace dlrt
