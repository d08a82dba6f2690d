#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "checkpoint/save/device_copy.h"
#include "checkpoint/save/layout.h"
#include "checkpoint/save/staging.h"
#include "support/fingerprint.h"

namespace dlrt {

/// One save's passage through staging memory: the trainer's side copies tensors into slabs, and
/// the writer takes the slabs in order.
///
/// A tensor on a device is copied on a side stream. There "copied" means that the trainer's stream
/// will wait for the copy; the trainer's thread never does. If the device has room, that is a copy
/// within it, and no file is deferred.
///
/// Only the trainer's side ever lets go of a tensor, since that may need Python's lock.
class Snapshot {
 public:
  /// As much of one file's data as fits a slab.
  struct Piece {
    size_t file = 0;
    size_t begin = 0;
    size_t bytes = 0;
  };

  /// With a null `device_copier`, all is copied straight to the host.
  Snapshot(Layout layout, Staging& staging, DeviceCopier* device_copier);

  /// The trainer's side. `copy` returns once all but the deferred files are copied, and `fence`
  /// once those are too. Both must be called, in that order.
  void copy();
  bool copied();  ///< Whether `fence` would not wait.
  void fence();
  /// The bytes that must reach the host before the training stream goes on.
  size_t blocking_device_bytes() const;
  /// The training that the copies wait for.
  const Marker& start() const { return start_; }

  /// The writer's side. It calls `await_writing` first. `take` waits for the piece, and throws if
  /// the snapshot was abandoned.
  Manifest& manifest() { return layout_.manifest; }
  const std::optional<RankView>& rank_view() const { return layout_.rank_view; }
  const std::vector<FilePlan>& files() const { return layout_.files; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  size_t data_bytes() const;
  const Staging& staging() const { return staging_; }
  void await_writing();
  void await_start() const;  ///< It throws as `take` does.
  std::shared_ptr<std::byte> take(size_t piece);
  void abandon(const std::exception_ptr& why);

  /// A second reader's side. It may `borrow` each piece that the writer has lent before freeing it,
  /// which gives null once the loan has ended. That does not wait for the writer.
  bool may_lend() const { return pieces_.size() <= staging_.budget_slabs(); }
  void lend(size_t first, size_t end);
  std::shared_ptr<std::byte> borrow(size_t piece);
  void end_loan();

  /// The fingerprint of a deferred tensor's bytes as they reached staging memory.
  void note_staged(size_t tensor, uint64_t fingerprint) { staged_[tensor] = fingerprint; }
  /// Once all is staged: whether each deferred tensor arrived as it was when the save began.
  bool intact() const;

 private:
  using SharedSlab = std::shared_ptr<Staging::Slab>;
  struct Held {
    SharedSlab for_writer;
    std::weak_ptr<Staging::Slab> with_writer;
    SharedSlab for_borrower;
    bool is_lent = false;
  };

  std::shared_ptr<std::byte> once_copied(const SharedSlab& slab) const;
  void watch_deferred_tensors();
  void hold_training() const;
  void fill_until(size_t end, size_t threads);
  void fill_pieces(size_t end);

  Layout layout_;
  Sources sources_;  ///< In place of the layout's.
  Staging& staging_;
  SideStreams side_;
  std::vector<c10::Stream> training_;  ///< The streams that were current when the save began.
  Marker start_;
  std::optional<Marker> copied_on_device_;
  size_t host_bytes_ = 0;  ///< Of the tensors that are on the CPU.
  std::vector<Piece> pieces_;
  size_t immediate_pieces_ = 0;
  std::vector<size_t> deferred_;  ///< The tensors that `at_start_` is of.
  Fingerprints at_start_;
  std::unordered_map<size_t, uint64_t> staged_;

  std::mutex claim_mutex_;  ///< Slabs go to pieces in order, or a small budget would deadlock.
  size_t claimed_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Held> slabs_;
  bool has_loan_ended_ = false;
  size_t filled_ = 0;
  Marker all_filled_;
  bool writable_ = false;
  std::exception_ptr abandoned_;
  std::atomic<bool> is_abandoned_ = false;

  std::jthread copier_;
};

/// Connects `staging` to the layout's devices, and tells it how much a save of that takes.
SideStreams prepare_staging(Staging& staging, const Layout& layout, size_t more_slabs = 0);

/// How many threads copy between tensors and staging memory: as many as torch computes with.
size_t copy_threads();

}  // namespace dlrt
