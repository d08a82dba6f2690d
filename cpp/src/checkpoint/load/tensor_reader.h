#pragma once

#include <map>
#include <memory>
#include <vector>

#include "checkpoint/format/extent.h"
#include "checkpoint/format/shard.h"
#include "checkpoint/format/tensor_bytes.h"
#include "checkpoint/load/checkpoint_reader.h"
#include "checkpoint/save/staging.h"

namespace dlrt {

/// Brings some of one checkpoint's tensors back, and verifies every byte that it reads.
/// Call `read_new` and `read_into` as needed, then `verify`, then `apply`.
class TensorReader {
 public:
  /// With `has_many_peers`, whole tensors go through the page cache, so that a node's disk gives
  /// them once and not once a rank. For two ranks, direct I/O was measured to be quicker still.
  TensorReader(CheckpointReader& checkpoint, Staging& staging, bool has_many_peers)
      : checkpoint_(checkpoint), staging_(staging), has_many_peers_(has_many_peers) {}

  /// A new tensor, which `verify` fills: with the whole of the saved one, or with a shard's box.
  at::Tensor read_new(size_t tensor, c10::Device device, const Shard* box = nullptr);
  /// Has `apply` overwrite a tensor that is in use.
  void read_into(size_t tensor, const at::Tensor& live, const Shard* box = nullptr);
  /// Has `verify` read a tensor's own chunks, and keep nothing.
  void check(size_t tensor);

  /// Reads everything once, and changes no tensor that is in use. Throws `CorruptionError`, which
  /// lists all the files that are missing, or the remote ones that are better downloaded first.
  void verify();
  /// Fills the tensors that are in use: from staging memory if the budget could hold them, or
  /// else by reading them again.
  void apply();

 private:
  struct Source {
    Path path;
    std::unique_ptr<File> file;
    std::vector<Extent> extents;  ///< Each item is an index in `items_`.
    size_t unsharded_bytes = 0;   ///< Those that other ranks are likely to read too.

    bool is_remote() const { return file && file->is_remote(); }
  };
  /// A chunk, or a file's header, which goes nowhere.
  struct Item {
    std::string name;
    std::string hash;
    at::Tensor into;
    bool live = false;
    std::optional<Excerpt> excerpt;  ///< If only some of the chunk is wanted.
  };
  struct Piece {
    const Source* source = nullptr;
    size_t begin = 0;
    size_t bytes = 0;
    bool has_live = false;
    Staging::Slab slab;
  };
  /// A box of a tensor in another library's checkpoint, which has no checksums.
  struct Import {
    size_t tensor = 0;
    std::vector<int64_t> offset;
    at::Tensor into;
    bool live = false;
  };
  enum class Pass { Verify, VerifyAndHold, Apply };

  void open(size_t file, Access access);
  std::vector<Chunk> open_chunks(size_t tensor, const Shard* box);
  void add(size_t tensor, const std::vector<Chunk>& chunks, const at::Tensor& into,
           const Shard* box, bool live);
  void copy_imports(bool live);
  bool holds_already(const Item& item);
  void avoid_damaged_files();
  std::vector<Piece> cut_into_pieces();
  void require_downloads(bool reads_twice) const;
  bool is_remote() const;
  size_t window() const;  ///< How many pieces may be under way.
  void read_pieces(Pass pass);
  void scatter(Piece& piece, bool live) const;

  CheckpointReader& checkpoint_;
  Staging& staging_;
  bool has_many_peers_;
  std::vector<c10::Device> devices_;
  SideStreams side_;
  std::map<size_t, Source> sources_;
  std::vector<Path> missing_;
  std::vector<Item> items_;
  std::vector<Import> imports_;
  std::vector<at::Tensor> overwritten_;
  bool held_ = false;
  std::vector<Piece> pieces_;
};

}  // namespace dlrt
