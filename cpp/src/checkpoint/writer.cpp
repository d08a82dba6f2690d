#include "checkpoint/writer.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_set>

#include "checkpoint/dtypes.h"
#include "checkpoint/tensor_bytes.h"
#include "support/hash.h"
#include "support/pipeline.h"
#include "support/report.h"

namespace dlrt {
namespace {

/// The length, then JSON, then spaces up to a block so that the data can be written directly.
std::string safetensors_header(const FilePlan& file, const std::vector<TensorRecord>& tensors) {
  std::string header(sizeof(uint64_t), '\0');
  header += R"({"__metadata__":{"format":"pt"})";
  std::unordered_set<std::string> keys{"__metadata__"};
  for (const Extent& extent : file.extents) {
    const TensorRecord& tensor = tensors[extent.item];
    std::string key = tensor.name.substr(file.prefix.size());
    while (!keys.insert(key).second) key += fmt::format("#{}", extent.item);
    const StoredType& type = *stored_type(tensor.dtype);
    std::vector<int64_t> shape = tensor.shape;
    if (type.parts > 1) shape.push_back(type.parts);
    fmt::format_to(std::back_inserter(header),
                   R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                   nlohmann::json(key).dump(), type.safetensors, fmt::join(shape, ","),
                   extent.begin, extent.begin + extent.bytes);
  }
  header += '}';
  header.resize(round_up(header.size(), block_bytes), ' ');
  static_assert(std::endian::native == std::endian::little);
  const uint64_t length = header.size() - sizeof(length);
  std::memcpy(header.data(), &length, sizeof(length));
  return header;
}

class Writer {
 public:
  explicit Writer(Snapshot& snapshot) : snapshot_(snapshot), manifest_(snapshot.manifest()) {}

  void begin_file(FileSystem& disk, const Path& directory, const FilePlan& plan) {
    const std::string header = safetensors_header(plan, manifest_.tensors);
    for (const Extent& extent : plan.extents) {
      if (extent.bytes == 0) continue;
      TensorRecord& tensor = manifest_.tensors[extent.item];
      tensor.chunks.push_back({.file = files_.size(),
                               .begin = header.size() + extent.begin,
                               .bytes = extent.bytes,
                               .offset = std::vector<int64_t>(tensor.shape.size()),
                               .shape = tensor.shape});
    }
    manifest_.files.push_back({.path = plan.name,
                               .bytes = header.size() + plan.data_bytes,
                               .header_bytes = header.size(),
                               .header_hash = hash_of(std::as_bytes(std::span(header)))});

    File& file = *files_.emplace_back(disk.create(directory / plan.name, Access::Direct));
    file.reserve(round_up(manifest_.files.back().bytes, block_bytes));
    const Pages aligned = allocate_pages(header.size());
    std::memcpy(aligned.get(), header.data(), header.size());
    file.write(0, {aligned.get(), header.size()});
  }

  void write_data() {
    std::vector<Staging::Slab> slabs(snapshot_.pieces().size());
    const auto write = [&](size_t index) {
      Staging::Slab slab = snapshot_.take(index);
      const Snapshot::Piece& piece = snapshot_.pieces()[index];
      files_[piece.file]->write(manifest_.files[piece.file].header_bytes + piece.begin,
                                {slab.get(), round_up(piece.bytes, block_bytes)});
      slabs[index] = std::move(slab);
    };
    Pipeline{.pieces = slabs.size(),
             .transfer = write,
             .digest = [&](size_t index) { digest(index, std::exchange(slabs[index], {})); },
             .on_failure = [&] { snapshot_.abandon(std::current_exception()); }}
        .run();
    for (const size_t index : nonfinite_) {
      manifest_.nonfinite.push_back(manifest_.tensors[index].name);
    }
  }

  void finish_files() {
    for (size_t i = 0; i < files_.size(); ++i) files_[i]->truncate(manifest_.files[i].bytes);
    for (const auto& file : files_) file->sync();
  }

 private:
  /// A tensor has one hash however many slabs it spans, so slabs must come in order.
  void digest(size_t index, const Staging::Slab& slab) {
    const Snapshot::Piece& piece = snapshot_.pieces()[index];
    const FilePlan& plan = snapshot_.files()[piece.file];
    for_each_part(plan.extents, piece.begin, {slab.get(), piece.bytes}, [&](const Part& part) {
      TensorRecord& tensor = manifest_.tensors[part.item];
      hasher_.add(part.data);
      if (part.is_last) tensor.chunks.front().hash = hasher_.finish();
      if (plan.is_model && has_nonfinite(tensor.dtype, part.data)) nonfinite_.insert(part.item);
    });
  }

  Snapshot& snapshot_;
  Manifest& manifest_;
  std::vector<std::unique_ptr<File>> files_;
  Hasher hasher_;
  std::set<size_t> nonfinite_;
};

}  // namespace

void write_tensor_files(FileSystem& disk, const Path& directory, Snapshot& snapshot) {
  Writer writer(snapshot);
  for (const FilePlan& file : snapshot.files()) writer.begin_file(disk, directory, file);
  writer.write_data();
  writer.finish_files();
}

}  // namespace dlrt
