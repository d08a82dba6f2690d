#pragma once

#include <filesystem>
#include <vector>

#include "support/variables.h"

namespace dlrt {

/// The logical CPUs in this thread's affinity mask.
std::vector<int> allowed_cpus();

/// How many physical cores `cpus` lie on, capped by the process's cgroup quota, and at least 1.
/// It reads `proc` and `sys` under `root`.
int usable_cores(const std::vector<int>& cpus, const std::filesystem::path& root);

/// Whether `OMP_NUM_THREADS` is the user's own choice. torchrun sets it to 1 if it was unset, which
/// shows in the environment that it was started with. `parent` is that process's folder in /proc.
bool user_chose_threads(const GetEnv& get_env, const std::filesystem::path& parent);

}  // namespace dlrt
