#include "spot/endpoint.h"

#include <map>

#include "helpers/helpers.h"

namespace dlrt::test {
namespace {

/// Decides on a made-up host. Addresses are only compared: nothing here connects.
class MadeUpHost : public ::testing::Test {
 protected:
  std::optional<Endpoint> find(const std::optional<std::string>& argument = std::nullopt) {
    const auto get = [&](const char* name) {
      return variables.contains(name) ? variables[name].c_str() : nullptr;
    };
    return find_endpoint(argument, get, root.path);
  }
  void be_nitro() { root.write("sys/devices/virtual/dmi/id/board_asset_tag", "i-0abc123\n"); }

  TemporaryDirectory root;
  std::map<std::string, std::string> variables;
};

TEST_F(MadeUpHost, OutsideEc2NothingIsContacted) {
  root.write("sys/devices/virtual/dmi/id/board_asset_tag", "Default string\n");
  EXPECT_EQ(find(), std::nullopt);
}

TEST_F(MadeUpHost, NitroHasTheDefaultAddressInEitherMode) {
  be_nitro();
  EXPECT_EQ(find(), (Endpoint{"169.254.169.254", 80, true}));
  variables["AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE"] = "IPv6";
  variables["AWS_EC2_METADATA_V1_DISABLED"] = "True";
  EXPECT_EQ(find(), (Endpoint{"fd00:ec2::254", 80, false}));
}

TEST_F(MadeUpHost, XenIsEc2Too) {
  root.write("sys/hypervisor/uuid", "EC2e1916-9099-7caf-fd21-012345abcdef\n");
  EXPECT_NE(find(), std::nullopt);
}

TEST_F(MadeUpHost, DisablingStopsAllButAnArgument) {
  be_nitro();
  variables["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = "http://127.0.0.1:1338/";
  EXPECT_EQ(find(), (Endpoint{"127.0.0.1", 1338}));
  variables["AWS_EC2_METADATA_DISABLED"] = "TRUE";
  EXPECT_EQ(find(), std::nullopt);
  EXPECT_EQ(find("http://[::1]:81"), (Endpoint{"::1", 81}));
  EXPECT_EQ(find("HTTP://[::1]"), (Endpoint{"::1", 80}));
}

TEST_F(MadeUpHost, AMalformedEndpointIsRefused) {
  for (const char* url : {"", "localhost", "https://localhost", "http://", "http://localhost:0",
                          "http://localhost:99999", "http://localhost/latest", "http://::1"}) {
    EXPECT_THAT([&] { find(url); }, ThrowsMessage<std::invalid_argument>(HasSubstr("host:port")))
        << url;
  }
}

}  // namespace
}  // namespace dlrt::test
