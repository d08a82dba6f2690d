#include "spot/metadata_client.h"

#include <httplib.h>

#include "support/report.h"

namespace dlrt {
namespace {

constexpr std::chrono::seconds request_timeout{1};
constexpr std::chrono::hours token_lifetime{6};
/// A token request that hangs delays a poll, so while reads work without one it is rarely retried.
constexpr std::chrono::minutes tokenless_period{10};
constexpr size_t max_body_bytes = 1 << 16;

constexpr const char* hop_limit_advice =
    "In a container this means that the instance's hop limit is 1: raise it with `aws ec2 "
    "modify-instance-metadata-options --http-put-response-hop-limit 2`, or use the host's network.";

}  // namespace

struct MetadataClient::Response {
  int status = 0;  ///< 0 if no answer came.
  std::string body;
  bool connected = true;

  bool is_busy() const { return status == 429 || status >= 500; }
};

MetadataClient::MetadataClient(Endpoint endpoint)
    : endpoint_(std::move(endpoint)),
      http_(std::make_unique<httplib::Client>(endpoint_.host, endpoint_.port)) {
  http_->set_connection_timeout(request_timeout);
  http_->set_read_timeout(request_timeout);
  http_->set_write_timeout(request_timeout);
}

MetadataClient::~MetadataClient() = default;

std::string MetadataClient::address() const {
  return fmt::format("{} port {}", endpoint_.host, endpoint_.port);
}

MetadataClient::Response MetadataClient::send(const char* method, const char* path,
                                              const char* header, const std::string& value) {
  Response response;
  httplib::Request request;
  request.method = method;
  request.path = path;
  if (!value.empty()) request.headers.emplace(header, value);
  const auto deadline = std::chrono::steady_clock::now() + 2 * request_timeout;
  request.content_receiver = [&](const char* data, size_t size, auto&&...) {
    response.body.append(data, size);
    return response.body.size() <= max_body_bytes && std::chrono::steady_clock::now() < deadline;
  };
  const httplib::Result result = http_->send(request);
  if (result) {
    response.status = result->status;
  } else {
    response.connected = result.error() == httplib::Error::Read;
  }
  return response;
}

MetadataClient::Response MetadataClient::renew_token() {
  Response response = send("PUT", "/latest/api/token", "X-aws-ec2-metadata-token-ttl-seconds",
                           std::to_string(std::chrono::seconds(token_lifetime).count()));
  const auto now = std::chrono::steady_clock::now();
  token_hung_ = response.status == 0 && response.connected;
  if (response.status == 200 && response.body.find_first_of("\r\n") == std::string::npos) {
    token_ = response.body;
    renew_at_ = now + token_lifetime / 2;
  } else if (token_hung_ || (response.status != 0 && !response.is_busy())) {
    renew_at_ = now + tokenless_period;
  }
  return response;
}

MetadataClient::Answer MetadataClient::get(const char* path) {
  using Status = Answer::Status;
  const auto read = [&] {
    if (std::chrono::steady_clock::now() >= renew_at_) {
      Response renewal = renew_token();
      if (token_.empty() && (!renewal.connected || renewal.is_busy())) return renewal;
    }
    if (token_.empty() && !endpoint_.allow_v1) return Response{.status = 401};
    return send("GET", path, "X-aws-ec2-metadata-token", token_);
  };

  const bool renews = std::chrono::steady_clock::now() >= renew_at_;
  Response response = read();
  if (response.status == 401) {
    token_.clear();
    renew_at_ = {};
    if (!renews) response = read();
  }

  if (response.status == 200 || response.status == 404) {
    if (token_hung_ && token_.empty() && !std::exchange(warned_of_hang_, true)) {
      warn("the metadata service did not answer a request for a token, so IMDSv1 is used. {}",
           hop_limit_advice);
    }
    return {response.status == 200 ? Status::Found : Status::Absent, std::move(response.body)};
  }
  if (response.status == 401 && token_hung_) {
    return {Status::Failed,
            fmt::format("it requires an IMDSv2 token, but did not answer the request for one. {}",
                        hop_limit_advice)};
  }
  if (response.status == 0) return {Status::Failed, "it does not answer."};
  return {response.is_busy() ? Status::Busy : Status::Failed,
          fmt::format("it answers with status {}. Check the instance's metadata options.",
                      response.status)};
}

}  // namespace dlrt
