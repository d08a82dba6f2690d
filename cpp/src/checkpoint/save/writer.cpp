#include "checkpoint/save/writer.h"

#include <set>
#include <unordered_set>

#include "checkpoint/format/file_names.h"
#include "checkpoint/format/tensor_bytes.h"
#include "checkpoint/save/tensor_file.h"
#include "support/hash.h"
#include "support/pipeline.h"

namespace dlrt {
namespace {

/// A file whose tensors all change is written straight from its slabs, and hashed behind the
/// writes. One with unchanged tensors is sorted: each is hashed first, and then goes its own way.
class Writer {
 public:
  Writer(FileSystem& disk, Path directory, Snapshot& snapshot, DedupIndex& dedup_index,
         const PlainFileListener& listener)
      : disk_(disk),
        directory_(std::move(directory)),
        snapshot_(snapshot),
        dedup_index_(dedup_index),
        listener_(listener),
        manifest_(snapshot.manifest()),
        slab_bytes_(snapshot.staging().slab_bytes()),
        most_held_(snapshot.staging().budget_slabs()),
        slabs_(snapshot.pieces().size()),
        hashes_(manifest_.tensors.size()),
        direct_(snapshot.files().size()) {}

  void write() {
    size_t first = 0;
    for (size_t index = 0; index < snapshot_.files().size(); ++index) {
      const FilePlan& plan = snapshot_.files()[index];
      const DedupIndex::Outlook outlook = dedup_index_.outlook(plan, manifest_.tensors);
      if (outlook != DedupIndex::Outlook::Changing) write_directly_until(first);
      const size_t end = first + round_up(plan.data_bytes, slab_bytes_) / slab_bytes_;
      if (outlook == DedupIndex::Outlook::Steady ||
          (outlook == DedupIndex::Outlook::Unknown && survey(plan, first))) {
        sort(plan, first, outlook == DedupIndex::Outlook::Unknown);
        written_ = end;
      } else {
        begin_direct(index, first, end);
      }
      first = end;
    }
    write_directly_until(first);
    for (const Direct& each : direct_) {
      if (each.file) each.file->truncate(each.record.bytes);
    }
    for (const Direct& each : direct_) {
      if (each.file) each.file->sync();
    }
    for (size_t index = 0; index < hashes_.size(); ++index) {
      for (Chunk& chunk : manifest_.tensors[index].chunks) chunk.hash = std::move(hashes_[index]);
    }
    for (const size_t index : nonfinite_) {
      manifest_.nonfinite.push_back(manifest_.tensors[index].name);
    }
  }

 private:
  struct Direct {
    std::unique_ptr<File> file;
    FileRecord record;
  };

  std::span<std::byte> data_of(size_t piece) {
    if (!slabs_[piece]) slabs_[piece] = snapshot_.take(piece);
    return {slabs_[piece].get(), snapshot_.pieces()[piece].bytes};
  }

  /// A tensor has one hash however many slabs it spans, so parts must come in order.
  void digest(const FilePlan& plan, const Part& part) {
    hasher_.add(part.data);
    if (part.is_last) hashes_[part.item] = hasher_.finish();
    if (plan.deferred) {
      fingerprinter_.add(part.data);
      if (part.is_last) snapshot_.note_staged(part.item, fingerprinter_.finish());
    }
    if (plan.is_model && has_nonfinite(manifest_.tensors[part.item].dtype, part.data)) {
      nonfinite_.insert(part.item);
    }
  }

  void begin_direct(size_t index, size_t first, size_t end) {
    const FilePlan& plan = snapshot_.files()[index];
    const std::string header = safetensors_header(plan, manifest_.tensors);
    if (listener_) listener_({plan.name, header, header.size() + plan.data_bytes, first, end});
    auto file = disk_.create(directory_ / plan.name, Access::Direct);
    file->reserve(round_up(header.size() + plan.data_bytes, block_bytes));
    record_file(*file, plan, header, manifest_);
    direct_[index] = {std::move(file), manifest_.files.back()};
  }

  void write_directly_until(size_t end) {
    const size_t first = std::exchange(written_, end);
    const auto write = [&](size_t index) {
      const Snapshot::Piece& piece = snapshot_.pieces()[first + index];
      const Direct& target = direct_[piece.file];
      target.file->write(target.record.header_bytes + piece.begin,
                         {data_of(first + index).data(), round_up(piece.bytes, block_bytes)});
    };
    const auto hash = [&](size_t index) {
      const Snapshot::Piece& piece = snapshot_.pieces()[first + index];
      const FilePlan& plan = snapshot_.files()[piece.file];
      for_each_part(plan.extents, piece.begin, data_of(first + index),
                    [&](const Part& part) { digest(plan, part); });
      slabs_[first + index].reset();
    };
    Pipeline{.pieces = end - first,
             .transfer = write,
             .digest = hash,
             .on_failure = [&] { snapshot_.abandon(std::current_exception()); }}
        .run();
  }

  /// Visits one tensor of the file whose pieces start at `first`. With `release`, it lets go of
  /// each slab that it comes to the end of.
  template <class Visitor>
  void visit(const Extent& extent, size_t first, bool release, const Visitor& visitor) {
    for (size_t done = 0; done < extent.bytes;) {
      const size_t piece = first + (extent.begin + done) / slab_bytes_;
      const std::span<std::byte> rest = data_of(piece).subspan((extent.begin + done) % slab_bytes_);
      const size_t count = std::min(rest.size(), extent.bytes - done);
      visitor(Part{extent.item, done, rest.first(count), done + count == extent.bytes});
      if (release && count == rest.size()) slabs_[piece].reset();
      done += count;
    }
  }

  DedupIndex::Match hash_and_match(const FilePlan& plan, const Extent& extent, size_t first) {
    visit(extent, first, false, [&](const Part& part) { digest(plan, part); });
    return dedup_index_.match(manifest_.tensors[extent.item], hashes_[extent.item], manifest_.step);
  }

  /// Whether to sort a file, judged by as much of it as staging memory holds.
  bool survey(const FilePlan& plan, size_t first) {
    using enum DedupIndex::Match;
    std::map<DedupIndex::Match, size_t> bytes;
    size_t seen = 0;
    for (const Extent& extent : plan.extents) {
      if (extent.begin + extent.bytes > most_held_ * slab_bytes_) break;
      bytes[hash_and_match(plan, extent, first)] += extent.bytes;
      seen += extent.bytes;
    }
    // A script need not count its steps, so a change also shows that training has gone on.
    return DedupIndex::is_worth_sharing(bytes[Unchanged] + (bytes[Differs] > 0 ? bytes[Repeat] : 0),
                                        seen);
  }

  void sort(const FilePlan& plan, size_t first, bool repeats_count) {
    const size_t header_bytes = safetensors_header(plan, manifest_.tensors).size();
    const size_t buffer_bytes = std::min(slab_bytes_, size_t{4} << 20);
    GrowingFile changed(disk_, directory_, plan, incomplete_name_for(plan.name), header_bytes,
                        buffer_bytes);
    const std::string shared_name = shared_name_for(plan.name);
    GrowingFile shared(disk_, directory_, plan, shared_name, header_bytes, buffer_bytes);
    for (const Extent& extent : plan.extents) {
      // One that is too large to hold cannot wait for its hash.
      const bool fits = extent.bytes > 0 && extent.bytes <= (most_held_ - 1) * slab_bytes_;
      const auto match = fits ? hash_and_match(plan, extent, first) : DedupIndex::Match::Differs;
      const bool unchanged = (match == DedupIndex::Match::Unchanged ||
                              (match == DedupIndex::Match::Repeat && repeats_count)) &&
                             names_.insert(manifest_.tensors[extent.item].name).second;
      if (unchanged && dedup_index_.reuse(extent.item, directory_, manifest_)) {
        visit(extent, first, true, [](const Part&) {});
        continue;
      }
      GrowingFile& target = unchanged ? shared : changed;
      target.add(extent);
      visit(extent, first, true, [&](const Part& part) {
        if (!fits) digest(plan, part);
        target.append(part.data);
      });
    }
    changed.finish(manifest_);
    shared.finish(manifest_);
    dedup_index_.note_written(directory_ / shared_name);
  }

  FileSystem& disk_;
  const Path directory_;
  Snapshot& snapshot_;
  DedupIndex& dedup_index_;
  const PlainFileListener& listener_;
  Manifest& manifest_;
  const size_t slab_bytes_;
  const size_t most_held_;
  std::vector<std::shared_ptr<std::byte>> slabs_;  ///< By piece.
  std::vector<std::string> hashes_;                ///< By tensor.
  std::vector<Direct> direct_;                     ///< By plan.
  size_t written_ = 0;                             ///< Pieces.
  Hasher hasher_;
  Fingerprinter fingerprinter_;
  std::set<size_t> nonfinite_;
  std::unordered_set<std::string_view>
      names_;  ///< Two paths can read alike, and two chunks may not overlap.
};

}  // namespace

void write_tensor_files(FileSystem& disk, const Path& directory, Snapshot& snapshot,
                        DedupIndex& dedup_index, const PlainFileListener& listener) {
  Writer(disk, directory, snapshot, dedup_index, listener).write();
}

}  // namespace dlrt
