#include "data/channel.h"

#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <system_error>

#include "support/memory.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {

/// A header, and after it one parcel: numbers that describe its tensors, its layout, their data.
class SharedBlock {
 public:
  struct Header {
    sem_t filled;
    sem_t emptied;
    std::atomic<bool> closed;
    size_t capacity;
    size_t numbers;
    size_t layout_bytes;
  };

  /// With room for a worker's error, so that it can say that there is no more.
  static constexpr size_t first_capacity = size_t{128} << 10;
  static constexpr size_t header_bytes = size_t{64} << 10;  // A whole page, on any processor.

  explicit SharedBlock(int owned) : descriptor(owned) {
    if (owned < 0)
      throw std::system_error(errno, std::generic_category(),
                              "cannot create shared memory for a loader worker");
    header_ = map(0, header_bytes);
  }
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock() { ::close(descriptor); }

  void reserve(size_t bytes) const {
    // Taken now, since a page that is missing later is a crash.
    if (TEMP_FAILURE_RETRY(fallocate(descriptor, 0, 0, static_cast<off_t>(header_bytes + bytes)))) {
      fail(
          "a loader's worker needs {} bytes of shared memory for a batch: {}. Use a smaller batch "
          "or fewer workers, or raise the memory limit.",
          bytes, std::generic_category().message(errno));
    }
  }

  /// Not to be touched before the first `reserve`.
  Header& header() const { return *reinterpret_cast<Header*>(header_.get()); }

  std::byte* data() {
    if (data_.get_deleter().bytes != header().capacity)
      data_ = map(header_bytes, header().capacity);
    return data_.get();
  }

  const int descriptor;

 private:
  Pages map(off_t offset, size_t bytes) const {
    void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
    if (address == MAP_FAILED) fail("cannot map {} bytes of a worker's shared memory", bytes);
    return Pages(static_cast<std::byte*>(address), Unmap{bytes});
  }

  Pages header_;
  Pages data_;
};

namespace {

constexpr size_t parcel_alignment = 64;

void await(sem_t& semaphore) {
  TEMP_FAILURE_RETRY(sem_wait(&semaphore));
}

}  // namespace

Sender::Sender(int descriptor)
    : block_(std::make_unique<SharedBlock>(fcntl(descriptor, F_DUPFD_CLOEXEC, 0))) {}

Sender::~Sender() = default;

bool Sender::send(const Parcel& parcel) {
  Batch tensors;
  std::vector<int64_t> numbers;
  size_t bytes = 0;
  for (const at::Tensor& given : parcel.tensors) {
    at::Tensor& tensor = tensors.emplace_back(given.resolve_conj().resolve_neg());
    if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.contiguous();
    numbers.insert(numbers.end(), {static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
    numbers.insert(numbers.end(), tensor.sizes().begin(), tensor.sizes().end());
    numbers.insert(numbers.end(), tensor.strides().begin(), tensor.strides().end());
    bytes += round_up(tensor.nbytes(), parcel_alignment);
  }
  const std::span description = std::as_bytes(std::span(numbers));
  size_t offset = round_up(description.size() + parcel.layout.size(), parcel_alignment);
  bytes += offset;

  SharedBlock::Header& header = block_->header();
  const size_t capacity = std::max(header.capacity, round_up(bytes, SharedBlock::first_capacity));
  if (capacity > header.capacity) block_->reserve(capacity);
  if (!header.closed) await(header.emptied);
  if (header.closed) return false;
  header.capacity = capacity;
  header.numbers = numbers.size();
  header.layout_bytes = parcel.layout.size();
  std::byte* data = block_->data();
  std::ranges::copy(std::as_bytes(std::span(parcel.layout)),
                    std::ranges::copy(description, data).out);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0) std::memcpy(data + offset, tensor.const_data_ptr(), tensor.nbytes());
    offset += round_up(tensor.nbytes(), parcel_alignment);
  }
  sem_post(&header.filled);
  return true;
}

Receiver::Receiver(std::shared_ptr<BatchTransfer> transfer)
    : transfer_(std::move(transfer)),
      block_(std::make_unique<SharedBlock>(memfd_create("dlrt-batches", MFD_CLOEXEC))) {
  block_->reserve(SharedBlock::first_capacity);
  SharedBlock::Header& header = block_->header();
  header.capacity = SharedBlock::first_capacity;
  sem_init(&header.filled, /*pshared=*/1, 0);
  sem_init(&header.emptied, /*pshared=*/1, 1);
  thread_ = start_thread("dlrt-receiver", [this, &header] {
    try {
      for (await(header.filled); !header.closed; await(header.filled)) take_out();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      failure_ = std::current_exception();
      arrived_.notify_one();
    }
  });
}

Receiver::~Receiver() {
  close();
}

int Receiver::descriptor() const {
  return block_->descriptor;
}

void Receiver::close() {
  SharedBlock::Header& header = block_->header();
  header.closed = true;
  sem_post(&header.filled);
  sem_post(&header.emptied);
}

void Receiver::take_out() {
  SharedBlock::Header& header = block_->header();
  const std::byte* data = block_->data();
  const auto* number = reinterpret_cast<const int64_t*>(data);
  const int64_t* end = number + header.numbers;
  std::vector<data::Field> fields;
  std::vector<c10::IntArrayRef> strides;
  for (; number != end; number += 2 + 2 * number[1]) {
    const int64_t* sizes = number + 2;
    fields.push_back({static_cast<c10::ScalarType>(number[0]), {sizes, sizes + number[1]}});
    strides.emplace_back(sizes + number[1], number[1]);
  }

  Parcel parcel{{reinterpret_cast<const char*>(end), header.layout_bytes},
                transfer_->allocate(fields)};
  data += round_up(header.numbers * sizeof(int64_t) + header.layout_bytes, parcel_alignment);
  for (size_t i = 0; i < fields.size(); ++i) {
    const at::Tensor& tensor = parcel.tensors[i];
    if (tensor.numel() == 0) continue;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fields[i].shape, strides[i]);
    std::memcpy(tensor.mutable_data_ptr(), data, tensor.nbytes());
    data += round_up(tensor.nbytes(), parcel_alignment);
  }
  sem_post(&header.emptied);

  const std::scoped_lock lock(mutex_);
  parcels_.push_back(std::move(parcel));
  arrived_.notify_one();
}

std::optional<Parcel> Receiver::receive(std::chrono::duration<double> patience) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait_for(lock, patience, [&] { return !parcels_.empty() || failure_; })) return {};
  if (parcels_.empty()) std::rethrow_exception(failure_);
  Parcel parcel = std::move(parcels_.front());
  parcels_.pop_front();
  return parcel;
}

}  // namespace dlrt
