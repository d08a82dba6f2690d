#include "checkpoint/load/tensor_reader.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/grad_mode.h>

#include <atomic>

#include "checkpoint/format/tensor_bytes.h"
#include "checkpoint/save/snapshot.h"
#include "support/hash.h"
#include "support/pipeline.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {
namespace {

/// How many slabs may be between the disk and their tensors.
constexpr size_t read_ahead = 12;
/// The same for a network, where each is a connection.
constexpr size_t remote_read_ahead = 32;
/// On a network, it is quicker to read so many unwanted bytes than to make another request.
constexpr size_t largest_remote_gap = size_t{256} << 10;
/// Ranks that share a disk may each read so much of a remote file's unsharded tensors.
constexpr size_t most_repeated_bytes = size_t{1} << 20;

}  // namespace

void TensorReader::open(size_t file, Access access) {
  if (sources_.contains(file)) return;
  const FileRecord& record = checkpoint_.manifest.files[file];
  Source source;
  try {
    source.path = locate(checkpoint_.disk, checkpoint_.path, record.path);
    if (checkpoint_.avoided.contains(source.path.filename())) {
      sources_.emplace(file, std::move(source));
      return;
    }
    source.file = checkpoint_.disk.open(source.path, access);
    if (const size_t size = source.file->size(); size != record.bytes) {
      throw CorruptionError(fmt::format("{} has {} bytes, and should have {}", source.path.string(),
                                        size, record.bytes),
                            {source.path});
    }
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) throw_unreadable(error, source.path);
    missing_.push_back(source.path);
  }
  source.extents.push_back({.begin = 0, .bytes = record.header_bytes, .item = items_.size()});
  items_.push_back({.name = "the header", .hash = record.header_hash});
  sources_.emplace(file, std::move(source));
}

std::vector<Chunk> TensorReader::open_chunks(size_t tensor, const Shard* box) {
  const std::vector<int64_t>& shape = checkpoint_.manifest.tensors[tensor].shape;
  std::vector<Chunk> chunks =
      box != nullptr ? checkpoint_.chunks_in(tensor, box->offset, box->local.sizes())
                     : checkpoint_.chunks_in(tensor, std::vector<int64_t>(shape.size()), shape);
  const Access access = has_many_peers_ && box == nullptr ? Access::Cached : Access::Direct;
  for (const Chunk& chunk : chunks) open(chunk.file, access);
  return chunks;
}

at::Tensor TensorReader::read_new(size_t tensor, c10::Device device, const Shard* box) {
  // The files must bear out the recorded size before any memory is spent on it.
  const std::vector<Chunk> chunks = open_chunks(tensor, box);
  const TensorRecord& record = checkpoint_.manifest.tensors[tensor];
  const c10::IntArrayRef shape = box != nullptr ? box->local.sizes() : record.shape;
  if (!missing_.empty()) return at::detail::empty_meta(shape, record.dtype);
  at::Tensor result = allocate_like(record, shape, device);
  add(tensor, chunks, result, box, false);
  return result;
}

void TensorReader::read_into(size_t tensor, const at::Tensor& live, const Shard* box) {
  add(tensor, open_chunks(tensor, box), live, box, true);
  overwritten_.push_back(live);
}

void TensorReader::check(size_t tensor) {
  const TensorRecord& record = checkpoint_.manifest.tensors[tensor];
  for (const Chunk& chunk : record.chunks) {
    open(chunk.file, Access::Direct);
    sources_.at(chunk.file).extents.push_back({chunk.begin, chunk.bytes, items_.size()});
    items_.push_back({record.name, chunk.hash});
  }
}

void TensorReader::add(size_t tensor, const std::vector<Chunk>& chunks, const at::Tensor& into,
                       const Shard* box, bool live) {
  devices_.push_back(into.device());
  if (checkpoint_.read_imported) {
    imports_.push_back(
        {tensor, box != nullptr ? box->offset : std::vector<int64_t>(into.dim()), into, live});
  }
  for (const Chunk& chunk : chunks) {
    Item item{checkpoint_.manifest.tensors[tensor].name, chunk.hash, into, live};
    Excerpt excerpt{chunk.shape};
    for (int64_t dim = 0; dim < into.dim(); ++dim) {
      const int64_t begin = chunk.offset[dim] - (box != nullptr ? box->offset[dim] : 0);
      const int64_t from = std::max<int64_t>(begin, 0);
      const int64_t size = std::min(begin + chunk.shape[dim], into.size(dim)) - from;
      if (size != into.size(dim)) item.into = item.into.detach().narrow(dim, from, size);
      excerpt.start.push_back(from - begin);
    }
    if (item.into.sizes() != chunk.shape) item.excerpt = std::move(excerpt);
    Source& source = sources_.at(chunk.file);
    source.extents.push_back({chunk.begin, chunk.bytes, items_.size()});
    source.unsharded_bytes += box == nullptr ? chunk.bytes : 0;
    items_.push_back(std::move(item));
  }
}

void TensorReader::copy_imports(bool live) {
  const at::NoGradGuard no_grad;
  for (const Import& each : imports_) {
    if (each.live != live || each.into.numel() == 0) continue;
    each.into.detach().copy_(
        checkpoint_.read_imported(each.tensor, each.offset, each.into.sizes().vec()));
  }
}

bool TensorReader::holds_already(const Item& item) {
  if (!item.live || item.excerpt) return false;
  staging_.allow(1);
  const Staging::Slab slab = staging_.acquire();
  Hasher hasher;
  for (size_t done = 0; done < item.into.nbytes(); done += staging_.slab_bytes()) {
    const std::span part(slab.get(), std::min(staging_.slab_bytes(), item.into.nbytes() - done));
    side_.run([&] { copy_out(item.into, done, part); }).wait();
    hasher.add(part);
  }
  return hasher.finish() == item.hash;
}

void TensorReader::avoid_damaged_files() {
  for (auto& [index, source] : sources_) {
    if (source.file) continue;
    std::erase_if(source.extents,
                  [&](const Extent& each) { return holds_already(items_[each.item]); });
    if (source.extents.empty()) continue;
    try {
      source.file = checkpoint_.disk.open(source.path, Access::Direct);
    } catch (const std::system_error& error) {
      throw_unreadable(error, source.path);
    }
  }
}

std::vector<TensorReader::Piece> TensorReader::cut_into_pieces() {
  std::vector<Piece> pieces;
  const size_t slab = staging_.slab_bytes();
  for (auto& [index, source] : sources_) {
    std::ranges::sort(source.extents, {}, &Extent::begin);
    const size_t largest_gap = source.is_remote() ? largest_remote_gap : slab;
    for (const Extent& extent : source.extents) {
      const size_t end = extent.begin + extent.bytes;
      for (size_t at = extent.begin; at < end;) {
        if (pieces.empty() || pieces.back().source != &source || at >= pieces.back().begin + slab ||
            at > pieces.back().begin + pieces.back().bytes + largest_gap) {
          pieces.push_back({.source = &source, .begin = at / block_bytes * block_bytes});
        }
        Piece& piece = pieces.back();
        at = std::min(end, piece.begin + slab);
        piece.bytes = at - piece.begin;
        piece.has_live = piece.has_live || items_[extent.item].live;
      }
    }
  }
  return pieces;
}

/// So that no byte crosses the network twice for one node.
void TensorReader::require_downloads(bool reads_twice) const {
  std::vector<Path> files;
  for (const auto& [index, source] : sources_) {
    const bool is_repeated =
        checkpoint_.shares_disk && source.unsharded_bytes > most_repeated_bytes;
    if (source.is_remote() && (reads_twice || is_repeated)) files.push_back(source.path);
  }
  if (!files.empty())
    throw CorruptionError(files.front().string() + " could not be downloaded", files);
}

bool TensorReader::is_remote() const {
  return std::ranges::any_of(sources_, [](const auto& each) { return each.second.is_remote(); });
}

size_t TensorReader::window() const {
  return is_remote() ? remote_read_ahead : read_ahead;
}

void TensorReader::verify() {
  if (!missing_.empty()) {
    throw CorruptionError(fmt::format("{}: No such file or directory", missing_.front().string()),
                          missing_);
  }
  if (checkpoint_.read_imported) return copy_imports(/*live=*/false);
  side_ = staging_.connect(devices_);
  side_.follow_current();  // Fence: a new tensor's memory may have an earlier owner still at work.
  avoid_damaged_files();
  pieces_ = cut_into_pieces();
  const auto live = static_cast<size_t>(std::ranges::count(pieces_, true, &Piece::has_live));
  held_ = std::min(live + window(), pieces_.size()) <= staging_.budget_slabs();
  require_downloads(/*reads_twice=*/!held_ && live > 0);
  staging_.allow((held_ ? live : 0) + window());
  read_pieces(held_ ? Pass::VerifyAndHold : Pass::Verify);
  side_.mark().wait();  // Fence: the new tensors are whole before anything is given them.
}

void TensorReader::apply() {
  if (checkpoint_.read_imported) return copy_imports(/*live=*/true);
  side_.follow_current();  // Fence: work that is under way ends before its tensors are overwritten.
  for (const at::Tensor& tensor : overwritten_) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  if (held_) {
    std::atomic<size_t> next = 0;
    run_on_threads(std::min(copy_threads(), pieces_.size() / 4), [&] {
      for (size_t index = next++; index < pieces_.size(); index = next++) {
        if (pieces_[index].slab) scatter(pieces_[index], true);
      }
    });
  } else if (!overwritten_.empty()) {
    for (auto& [index, source] : sources_) {
      std::erase_if(source.extents, [&](const Extent& part) { return !items_[part.item].live; });
    }
    pieces_ = cut_into_pieces();
    try {
      read_pieces(Pass::Apply);
    } catch (const std::runtime_error& error) {
      fail<CheckpointError>("{} on a second reading. The state is partly restored: restore again.",
                            error.what());
    }
  }
  pieces_.clear();  // Waits for the copies from each slab.
}

void TensorReader::read_pieces(Pass pass) {
  const auto read = [&](size_t index) {
    Piece& piece = pieces_[index];
    piece.slab = staging_.acquire();
    const std::span blocks(piece.slab.get(), round_up(piece.bytes, block_bytes));
    const Path& path = piece.source->path;
    try {
      if (piece.source->file->read(piece.begin, blocks) >= piece.bytes) return;
    } catch (const std::system_error& error) {
      throw_unreadable(error, path);
    }
    throw CorruptionError(path.string() + " is truncated", {path});
  };
  Hasher hasher;
  const auto check = [&](size_t index) {
    const Piece& piece = pieces_[index];
    const Source& source = *piece.source;
    for_each_part(
        source.extents, piece.begin, {piece.slab.get(), piece.bytes}, [&](const Part& part) {
          hasher.add(part.data);
          if (part.is_last && hasher.finish() != items_[part.item].hash) {
            throw CorruptionError(fmt::format("{}: {} does not match its checksum",
                                              source.path.string(), items_[part.item].name),
                                  {source.path});
          }
        });
  };
  const auto deliver = [&](size_t index) {
    Piece& piece = pieces_[index];
    scatter(piece, pass == Pass::Apply);
    if (pass != Pass::VerifyAndHold || !piece.has_live) piece.slab.reset();
  };
  const auto cancel = [&] {
    for (const auto& [index, source] : sources_) {
      if (source.file) source.file->cancel_reads();
    }
  };
  // The window is within the pool, so that `acquire` never waits.
  Pipeline{.pieces = pieces_.size(),
           .window = std::min(window(), staging_.budget_slabs()),
           .compute_threads = std::min<size_t>(copy_threads(), 4),
           .transfer_threads = is_remote() ? remote_read_ahead : Pipeline().transfer_threads,
           .transfer = read,
           .digest = check,
           .finish = deliver,
           .on_failure = cancel,
           .is_interruptible = is_remote()}
      .run();
}

void TensorReader::scatter(Piece& piece, bool live) const {
  const auto copy = [&](const Part& part) {
    const Item& item = items_[part.item];
    if (!item.into.defined() || item.live != live) return;
    if (item.excerpt) {
      copy_in(item.into, *item.excerpt, part.offset, part.data);
    } else {
      copy_in(item.into, part.offset, part.data);
    }
  };
  Staging::copies_of(piece.slab) = side_.run([&] {
    for_each_part(piece.source->extents, piece.begin, {piece.slab.get(), piece.bytes}, copy);
  });
}

}  // namespace dlrt
