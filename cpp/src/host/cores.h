#pragma once

#include <filesystem>
#include <vector>

namespace dlrt {

/// The logical CPUs in this thread's affinity mask.
std::vector<int> allowed_cpus();

/// How many physical cores `cpus` lie on, capped by the process's cgroup quota, and at least 1.
/// It reads `proc` and `sys` under `root`.
int usable_cores(const std::vector<int>& cpus, const std::filesystem::path& root);

}  // namespace dlrt
