#include "spot/endpoint.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fstream>

#include "support/report.h"

namespace dlrt {
namespace {

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string first_word(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return lower_case(word);
}

bool is_ec2(const std::filesystem::path& root) {
  return first_word(root / "sys/devices/virtual/dmi/id/board_asset_tag").starts_with("i-") ||
         first_word(root / "sys/hypervisor/uuid").starts_with("ec2");
}

Endpoint parse_url(const std::string& url, std::string_view origin) {
  const auto check = [&](bool holds) {
    require(holds, "{} must be of the form http://host or http://host:port, not \"{}\"", origin,
            url);
  };
  constexpr std::string_view scheme = "http://";
  check(lower_case(url).starts_with(scheme));
  std::string_view rest = std::string_view(url).substr(scheme.size());
  while (rest.ends_with('/')) rest.remove_suffix(1);

  Endpoint endpoint;
  if (const size_t colon = rest.rfind(':'); colon != rest.npos && !rest.ends_with(']')) {
    const auto [end, error] = std::from_chars(rest.data() + colon + 1, rest.end(), endpoint.port);
    check(error == std::errc() && end == rest.end() && endpoint.port > 0 && endpoint.port < 65536);
    rest = rest.substr(0, colon);
  }
  const bool bracketed = rest.starts_with('[') && rest.ends_with(']');
  if (bracketed) rest = rest.substr(1, rest.size() - 2);
  check(!rest.empty() && std::ranges::all_of(rest, [&](unsigned char c) {
    return std::isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  }));
  endpoint.host = rest;
  return endpoint;
}

}  // namespace

std::optional<Endpoint> find_endpoint(const std::optional<std::string>& argument,
                                      const GetEnv& get_env, const std::filesystem::path& root) {
  const auto text_of = [&](const char* name) { return variable(get_env, name).value_or(""); };
  constexpr const char* url_variable = "AWS_EC2_METADATA_SERVICE_ENDPOINT";

  Endpoint endpoint;
  if (argument) {
    endpoint = parse_url(*argument, "endpoint");
  } else if (lower_case(text_of("AWS_EC2_METADATA_DISABLED")) == "true") {
    return std::nullopt;
  } else if (const std::string url = text_of(url_variable); !url.empty()) {
    endpoint = parse_url(url, url_variable);
  } else {
    if (!is_ec2(root)) return std::nullopt;
    const std::string mode = lower_case(text_of("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE"));
    require(mode.empty() || mode == "ipv4" || mode == "ipv6",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE must be IPv4 or IPv6, not \"{}\"", mode);
    endpoint.host = mode == "ipv6" ? "fd00:ec2::254" : "169.254.169.254";
  }
  endpoint.allow_v1 = lower_case(text_of("AWS_EC2_METADATA_V1_DISABLED")) != "true";
  return endpoint;
}

}  // namespace dlrt
