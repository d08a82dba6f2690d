#include "dlrt/checkpoint.h"

#include "checkpoint/inspect/visit.h"
#include "checkpoint/load/state_loader.h"
#include "support/report.h"

namespace dlrt {

Value load(const std::string& location, const LoadOptions& options) {
  require(!(options.best && options.step), "load takes a step or the best, not both");
  Visit visit(location);
  require(!visit.place->checkpoint || !(options.best || options.step),
          "{} is one checkpoint. To choose among several, name its run.", location);
  Value tree;
  const CheckpointReader& stored =
      visit.place->load({options.step, options.best}, [&](CheckpointReader& checkpoint) {
        tree = load_tree(checkpoint, visit.staging, options.only);
      });
  if (const auto& names = stored.manifest.nonfinite; !names.empty())
    warn("{} holds NaN or infinity in {}.", stored.path.filename().string(), names.front());
  Value::Dict result = tree.as<Value::Dict>();
  result.emplace_back("name", stored.path.filename().string());
  return result;
}

Value read_checkpoint(const std::filesystem::path& directory) {
  RunDirectory run(local_file_system(), directory);
  const std::vector<CheckpointId> ids = run.list();
  if (ids.empty()) fail<CheckpointError>("{} holds no checkpoint", run.path().string());
  CheckpointReader checkpoint(run.disk(), run.path() / ids.front().name());
  Staging staging(default_staging_bytes());
  return load_tree(checkpoint, staging);
}

}  // namespace dlrt
