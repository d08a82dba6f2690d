#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "spot/endpoint.h"

namespace httplib {
class Client;
}

namespace dlrt {

/// Reads EC2's metadata service, with an IMDSv2 token wherever one can be had. It connects
/// directly, whatever proxy is set, and no request takes more than a few seconds.
/// For one thread at a time.
class MetadataClient {
 public:
  struct Answer {
    enum class Status { Found, Absent, Busy, Failed };
    Status status = Status::Failed;
    std::string text;  ///< The body if found, and else the reason.
  };

  explicit MetadataClient(Endpoint endpoint);
  ~MetadataClient();

  Answer get(const char* path);
  std::string address() const;

 private:
  struct Response;
  Response send(const char* method, const char* path, const char* header, const std::string& value);
  Response renew_token();

  Endpoint endpoint_;
  std::unique_ptr<httplib::Client> http_;
  std::string token_;
  std::chrono::steady_clock::time_point renew_at_;
  bool token_hung_ = false;
  bool warned_of_hang_ = false;
};

}  // namespace dlrt
