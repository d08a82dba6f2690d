#pragma once

#include <span>
#include <string>
#include <vector>

namespace dlrt::meter {

/// `command` with `***` in place of whatever looks like a secret, by the rules in docs/meter.md.
/// Each entry of `environment` is `NAME=value`. Pure. In doubt, it masks.
std::vector<std::string> mask_secrets(std::span<const std::string> command,
                                      std::span<const std::string> environment);

}  // namespace dlrt::meter
