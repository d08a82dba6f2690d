#include "storage/stores.h"

#include <mutex>

#include "support/report.h"

namespace dlrt {
namespace {

struct Schemes {
  std::mutex mutex;
  std::map<std::string, StoreFactory> factories{{"s3", s3_store}};
};

Schemes& schemes() {
  static auto* all = new Schemes;
  return *all;
}

}  // namespace

void register_store(const std::string& scheme, StoreFactory factory) {
  require(!scheme.empty() && scheme.find_first_of(":/") == std::string::npos && factory != nullptr,
          "register_store takes a scheme such as \"gs\", with no \"://\", and a function");
  const std::scoped_lock lock(schemes().mutex);
  schemes().factories[scheme] = std::move(factory);
}

std::unique_ptr<Store> store_for_url(const std::string& url) {
  std::unique_lock lock(schemes().mutex);
  const auto known = schemes().factories.find(url.substr(0, url.find("://")));
  require(known != schemes().factories.end(),
          "{} has an unsupported URL scheme. Use a directory or s3://bucket/prefix.", url);
  const StoreFactory factory = known->second;
  lock.unlock();
  return factory(url);
}

}  // namespace dlrt
