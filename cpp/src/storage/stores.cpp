#include "storage/stores.h"

#include <mutex>

#include "support/report.h"

namespace dlrt {
namespace {

struct Schemes {
  std::mutex mutex;
  std::map<std::string, StoreFactory> factories;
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

BuiltInStore::BuiltInStore(const char* scheme,
                           std::unique_ptr<Store> (*make)(const std::string&)) noexcept {
  schemes().factories.emplace(scheme, make);
}

std::unique_ptr<Store> store_for_url(const std::string& url) {
  std::unique_lock lock(schemes().mutex);
  const auto known = schemes().factories.find(url.substr(0, url.find("://")));
  if (known == schemes().factories.end()) {
    std::string names;
    for (const auto& [scheme, make] : schemes().factories)
      names += fmt::format(" or {}://", scheme);
    fail<std::invalid_argument>("{} has an unsupported URL scheme. Use a directory{}.", url, names);
  }
  const StoreFactory factory = known->second;
  lock.unlock();
  return factory(url.substr(0, std::max(url.find_last_not_of('/') + 1, url.find("://") + 3)));
}

}  // namespace dlrt
