#include "checkpoint/save/snapshot.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "checkpoint/format/tensor_bytes.h"
#include "support/threads.h"

namespace dlrt {

size_t copy_threads() {
  return static_cast<size_t>(std::clamp(at::get_num_threads(), 1, 16));
}

SideStreams prepare_staging(Staging& staging, const Layout& layout, size_t more_slabs) {
  std::vector<c10::Device> devices;
  devices.reserve(layout.sources.size());
  size_t bytes = 0;
  for (const at::Tensor& source : layout.sources) {
    devices.push_back(source.device());
    bytes += source.nbytes();
  }
  SideStreams side = staging.connect(devices, bytes);
  size_t slabs = more_slabs;
  for (const FilePlan& file : layout.files)
    slabs += round_up(file.data_bytes, staging.slab_bytes()) / staging.slab_bytes();
  staging.expect(slabs);
  return side;
}

Snapshot::Snapshot(Layout layout, Staging& staging, DeviceCopier* device_copier)
    : layout_(std::move(layout)),
      staging_(staging),
      side_(prepare_staging(staging, layout_)),
      training_(side_.current()) {
  if (layout_.rank_view)
    layout_.rank_view->fingerprints = Fingerprints(std::exchange(layout_.replicated, {}));
  for (const at::Tensor& source : layout_.sources)
    host_bytes_ += source.is_cpu() ? source.nbytes() : 0;
  side_.follow_current();  // Fence: the copies see the step's results.
  if (auto copied = device_copier != nullptr ? device_copier->copy(layout_, side_) : std::nullopt) {
    sources_ = *std::move(copied);
    copied_on_device_ = side_.mark();
    for (FilePlan& file : layout_.files) file.deferred = false;
  } else {
    sources_.tensors = layout_.sources;
    for (const FilePlan& file : layout_.files) sources_.extents.push_back(file.extents);
    watch_deferred_tensors();
  }
  start_ = Marker(training_);

  for (size_t index = 0; index < layout_.files.size(); ++index) {
    const FilePlan& file = layout_.files[index];
    for (size_t begin = 0; begin < file.data_bytes; begin += staging.slab_bytes()) {
      pieces_.push_back({index, begin, std::min(staging.slab_bytes(), file.data_bytes - begin)});
    }
    if (!file.deferred) immediate_pieces_ = pieces_.size();
  }
  slabs_.resize(pieces_.size());
  // Writing would take cores from the copy that the trainer is waiting for, so it starts after
  // that copy, unless the copy needs it to free slabs.
  writable_ = immediate_pieces_ > staging.budget_slabs();
}

void Snapshot::watch_deferred_tensors() {
  std::vector<at::Tensor> watched;
  for (const FilePlan& file : layout_.files) {
    if (!file.deferred) continue;
    for (const Extent& extent : file.extents) {
      // An alias keeps the memory alive even if the optimizer's tensor is pointed elsewhere.
      // What is on the CPU here is small, such as a count of steps.
      at::Tensor& source = sources_.tensors[extent.item];
      source = source.is_cpu() ? source.detach().clone() : source.detach();
      if (source.is_cpu() || extent.bytes == 0) continue;
      deferred_.push_back(extent.item);
      watched.push_back(source);
    }
  }
  at_start_ = Fingerprints(watched);
}

void Snapshot::copy() {
  fill_until(immediate_pieces_, copy_threads());
  const Marker read = copied_on_device_ ? *copied_on_device_ : side_.mark();
  read.hold(training_);  // Fence: the next step changes or frees nothing that the copies read.
  layout_.sources.clear();
  for (size_t file = 0; file < layout_.files.size(); ++file) {
    if (layout_.files[file].deferred) continue;
    for (const Extent& extent : sources_.extents[file]) sources_.tensors[extent.item].reset();
  }
  if (immediate_pieces_ < pieces_.size()) {
    copier_ = start_thread("dlrt-copy", [this] { fill_until(pieces_.size(), 1); });
  }
  const std::scoped_lock lock(mutex_);
  writable_ = true;
  changed_.notify_all();
}

bool Snapshot::copied() {
  if (immediate_pieces_ == pieces_.size()) return true;
  const std::scoped_lock lock(mutex_);
  return (filled_ == pieces_.size() && all_filled_.passed()) || abandoned_;
}

void Snapshot::fence() {
  if (!copied()) fill_until(pieces_.size(), copy_threads());
  if (copier_.joinable()) copier_.join();
  if (immediate_pieces_ < pieces_.size()) hold_training();
  sources_.tensors.clear();
}

void Snapshot::hold_training() const {
  const Marker read = side_.mark();
  // A stream that is capturing cannot wait for work outside its graph.
  if (is_capturing()) return static_cast<void>(read.wait());  // Guard: so the host waits.
  // Another thread may be the one to call, as through SaveHandle::wait.
  for (const auto& streams : {side_.current(), training_}) {
    read.hold(streams);  // Fence: the optimizer steps after its state has been copied.
  }
}

bool Snapshot::intact() const {
  return std::ranges::equal(at_start_.get(), deferred_, {}, {},
                            [&](size_t tensor) { return staged_.at(tensor); });
}

size_t Snapshot::blocking_device_bytes() const {
  size_t bytes = 0;
  for (const Piece& piece : std::span(pieces_).first(copied_on_device_ ? 0 : immediate_pieces_))
    bytes += piece.bytes;
  return bytes - std::min(bytes, host_bytes_);
}

size_t Snapshot::data_bytes() const {
  size_t bytes = 0;
  for (const FilePlan& file : layout_.files) bytes += file.data_bytes;
  return bytes;
}

void Snapshot::await_writing() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return abandoned_ || writable_; });
}

void Snapshot::await_start() const {
  if (!start_.wait([&] { return is_abandoned_.load(); })) std::rethrow_exception(abandoned_);
}

std::shared_ptr<std::byte> Snapshot::take(size_t piece) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return abandoned_ || slabs_[piece].for_writer; });
  if (abandoned_) std::rethrow_exception(abandoned_);
  const SharedSlab slab = std::move(slabs_[piece].for_writer);
  slabs_[piece].with_writer = slab;
  lock.unlock();
  return once_copied(slab);
}

std::shared_ptr<std::byte> Snapshot::once_copied(const SharedSlab& slab) const {
  const auto gives_up = [&] { return is_abandoned_.load(); };
  Staging::copies_of(*slab).wait(gives_up);  // Fence: the writer reads a slab once it is filled.
  if (is_abandoned_) std::rethrow_exception(abandoned_);
  return {slab, slab->get()};
}

void Snapshot::lend(size_t first, size_t end) {
  const std::scoped_lock lock(mutex_);
  for (Held& held : std::span(slabs_).subspan(first, has_loan_ended_ ? 0 : end - first)) {
    held.is_lent = true;
    held.for_borrower = held.for_writer ? held.for_writer : held.with_writer.lock();
  }
}

std::shared_ptr<std::byte> Snapshot::borrow(size_t piece) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return abandoned_ || has_loan_ended_ || slabs_[piece].for_borrower; });
  const SharedSlab slab = std::move(slabs_[piece].for_borrower);
  lock.unlock();
  return slab ? once_copied(slab) : nullptr;
}

void Snapshot::end_loan() {
  std::vector<SharedSlab> dropped;  // After the lock, since that may wait for a device.
  const std::scoped_lock lock(mutex_);
  has_loan_ended_ = true;
  for (Held& held : slabs_) {
    held.is_lent = false;
    dropped.push_back(std::move(held.for_borrower));
  }
  changed_.notify_all();
}

void Snapshot::abandon(const std::exception_ptr& why) {
  // Let go after the lock, since that may wait for a device.
  std::vector<Held> dropped(pieces_.size());
  const std::scoped_lock lock(mutex_);
  if (!abandoned_) abandoned_ = why;
  is_abandoned_ = true;
  dropped.swap(slabs_);
  changed_.notify_all();
}

void Snapshot::fill_until(size_t end, size_t threads) {
  // Below a few slabs, starting a thread costs more than it saves. A device does its own copying.
  if (!side_.streams().empty())
    threads = std::min(threads, host_bytes_ / staging_.slab_bytes() / 4);
  run_on_threads(std::min(threads, end / 4), [&] {
    try {
      fill_pieces(end);
    } catch (...) {
      abandon(std::current_exception());
    }
  });
}

void Snapshot::fill_pieces(size_t end) {
  while (true) {
    std::unique_lock claim(claim_mutex_);
    if (claimed_ >= end) return;
    const size_t index = claimed_++;
    Staging::Slab slab = staging_.acquire();
    claim.unlock();

    const Piece& piece = pieces_[index];
    Staging::copies_of(slab) = side_.run([&] {
      for_each_part(
          sources_.extents[piece.file], piece.begin, {slab.get(), piece.bytes},
          [&](const Part& part) { copy_out(sources_.tensors[part.item], part.offset, part.data); });
    });

    const std::scoped_lock lock(mutex_);
    if (abandoned_) return;
    Held& held = slabs_[index];
    held.for_writer = std::make_shared<Staging::Slab>(std::move(slab));
    if (held.is_lent) held.for_borrower = held.for_writer;
    if (++filled_ == pieces_.size()) all_filled_ = side_.mark();
    if (writable_) changed_.notify_all();
  }
}

}  // namespace dlrt
