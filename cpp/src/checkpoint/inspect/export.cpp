#include "checkpoint/inspect/inspect.h"

#include "checkpoint/format/storable.h"
#include "checkpoint/save/file_planner.h"
#include "checkpoint/save/tensor_file.h"
#include "storage/stores.h"
#include "support/report.h"

namespace dlrt {

void write_safetensors(const Path& file, const NamedTensors& tensors) {
  std::vector<TensorRecord> records;
  FilePlan plan;
  for (const auto& [name, tensor] : tensors) {
    check_storable(name, tensor);
    plan.extents.push_back({.bytes = tensor.nbytes(), .item = records.size()});
    records.push_back(record_of(name, tensor));
  }
  place_extents(plan, records);
  const std::string header = safetensors_header(plan, records);
  const auto out = local_file_system()->create(file, Access::Cached);
  out->write(0, std::as_bytes(std::span(header)));
  for (const Extent& extent : plan.extents) {
    const at::Tensor dense = tensors[extent.item].second.contiguous();
    out->write(header.size() + extent.begin,
               {static_cast<const std::byte*>(dense.const_data_ptr()), extent.bytes});
  }
  out->sync();
}

bool has_object(const std::string& folder, const std::string& name) {
  return store_for_url(folder)->size_of(name).has_value();
}

void upload_file(const Path& file, const std::string& folder) {
  store_for_url(folder)->put({{.key = file.filename(), .file = file}}, {});
}

}  // namespace dlrt
