#include "distributed/determinism.h"

#include <ATen/Context.h>

#include <cstdlib>

#include "support/report.h"
#include "support/variables.h"

namespace dlrt {

std::map<std::string, std::string> make_deterministic() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicCuDNN(true);
  context.setBenchmarkCuDNN(false);
  context.setDeterministicMkldnn(true);

  // NVLink switches add in no fixed order. cuBLAS is repeatable with either of two workspaces.
  const bool has_small_workspace = variable(std::getenv, "CUBLAS_WORKSPACE_CONFIG") == ":16:8";
  std::map<std::string, std::string> variables{
      {"NCCL_NVLS_ENABLE", "0"},
      {"CUBLAS_WORKSPACE_CONFIG", has_small_workspace ? ":16:8" : ":4096:8"}};
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  return variables;
}

void require_deterministic_group() {
  if (variable(std::getenv, "NCCL_NVLS_ENABLE") == "0") return;
  fail(
      "deterministic=True cannot be applied to an NCCL process group that already exists, so its "
      "reductions may not be reproducible. Let dlrt.init() create the group, or export "
      "NCCL_NVLS_ENABLE=0.");
}

}  // namespace dlrt
