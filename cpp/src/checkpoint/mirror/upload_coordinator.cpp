#include "checkpoint/mirror/upload_coordinator.h"

#include <atomic>

#include "support/interrupt.h"
#include "support/report.h"
#include "support/threads.h"

namespace dlrt {

/// Owned by the job too, whose thread calls `receive`. Its lock is taken after the job's.
struct UploadCoordinator::Shared {
  void receive(ControlPlane& job, const Fields& fields) {
    const std::scoped_lock lock(mutex);
    const std::string& word = fields.at(0);
    if (word == "progress") {
      take({CheckpointId::parse(fields.at(1)), fields.at(2) == "true", fields.at(3) == "true",
            std::stoll(fields.at(4)), fields.at(5), fields.at(6), fields.at(7) == "true",
            CheckpointId::parse(fields.at(8)), std::stoll(fields.at(9)), fields.at(10) == "true"});
    } else if (word == "cancel") {
      cancel.request_stop();
    } else if (word == "sent" && std::stoll(fields.at(1)) == requests) {
      replies.push_back(fields);
    } else if (word == "send" && !keeps_a_disk &&
               !(unpack(fields.at(3)).empty() && unpack(fields.at(4)).empty())) {
      return;
    } else if (word == "send" && serves && closed) {
      job.to_hub(channel,
                 packed("sent", fields.at(1), 0, 0,
                        fmt::format("rank {} has already shut down and cannot upload its files",
                                    job.member.rank)));
    } else if (word == "send" && serves) {
      request = fields;
      cancel.request_stop();  // Rank 0 no longer waits for any earlier one.
      cancel = {};
      changed.notify_all();
    }
  }

  void take(MirrorProgress news) {
    progress = std::move(news);
    taken_over = !progress.takeover.empty();
  }

  std::string channel;
  std::mutex mutex;
  std::condition_variable changed;
  MirrorProgress progress;
  std::atomic<bool> taken_over = false;

  // Rank 0's own.
  int64_t requests = 0;
  std::vector<Fields> replies;

  // The other ranks'.
  bool serves = false;
  bool keeps_a_disk = false;
  bool closed = false;
  Fields request;
  std::stop_source cancel;
};

UploadCoordinator::UploadCoordinator(std::shared_ptr<ControlPlane> job, Send send)
    : job_(std::move(job)), send_(std::move(send)), shared_(std::make_shared<Shared>()) {
  if (!job_) return;
  const ControlPlane::Lock lock = job_->lock();
  shared_->channel = job_->new_channel("mirror");
  job_->listen(shared_->channel, [shared = shared_, owner = job_.get()](int, const Fields& fields) {
    shared->receive(*owner, fields);
  });
}

UploadCoordinator::~UploadCoordinator() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->closed = true;
  shared_->cancel.request_stop();
  shared_->changed.notify_all();
}

void UploadCoordinator::serve(bool keeps_a_disk) {
  const std::scoped_lock lock(shared_->mutex);
  shared_->keeps_a_disk = keeps_a_disk;
  if (std::exchange(shared_->serves, true)) return;
  thread_ = start_thread("dlrt-upload", [this] { answer(); });
}

void UploadCoordinator::answer() {
  Shared& shared = *shared_;
  while (true) {
    std::unique_lock lock(shared.mutex);
    shared.changed.wait(lock, [&] { return shared.closed || !shared.request.empty(); });
    if (shared.request.empty()) return;
    const Fields request = std::exchange(shared.request, {});
    const std::stop_token stop = shared.cancel.get_token();
    lock.unlock();

    Sent sent;
    std::string error;
    try {
      sent = send_({CheckpointId::parse(request.at(2)).value_or(CheckpointId{}),
                    unpack(request.at(3)), unpack(request.at(4))},
                   stop);
    } catch (const std::exception& failure) {
      error = fmt::format("on rank {}: {}", job_->member.rank, failure.what());
    }
    const ControlPlane::Lock held = job_->lock();
    job_->to_hub(shared.channel,
                 packed("sent", request[1], sent.files, sent.bytes, error, sent.damage));
  }
}

Sent UploadCoordinator::send(const SendRequest& request, size_t helpers,
                             const std::stop_token& stop) {
  if (helpers == 0) return send_(request, stop);
  Shared& shared = *shared_;
  {
    const ControlPlane::Lock held = job_->lock();
    const std::scoped_lock lock(shared.mutex);
    shared.replies.clear();
    job_->to_others(shared.channel, packed("send", ++shared.requests, request.id.name(),
                                           pack(request.lacking), pack(request.doubted)));
  }
  const auto call_off = [&] {
    const ControlPlane::Lock held = job_->lock();
    job_->to_all(shared.channel, packed("cancel"));  // Also wakes the wait below.
  };
  const std::stop_callback on_stop(stop, call_off);
  Sent sent;
  try {
    sent = send_(request, stop);
  } catch (const std::exception&) {
    call_off();
    throw;
  }

  ControlPlane::Lock held = job_->lock();
  job_->wait(held, [&] {
    const std::scoped_lock lock(shared.mutex);
    return shared.replies.size() == helpers || stop.stop_requested();
  });
  const std::scoped_lock lock(shared.mutex);
  if (shared.replies.size() < helpers) fail("the upload was cancelled");
  for (const Fields& reply : shared.replies) {
    if (!reply.at(4).empty()) fail("{}", reply[4]);
    sent.files += std::stoull(reply[2]);
    sent.bytes += std::stoull(reply[3]);
    if (sent.damage.empty()) sent.damage = reply.at(5);
  }
  return sent;
}

size_t UploadCoordinator::await_early_uploads(const CheckpointId& id, const std::stop_token& stop) {
  constexpr std::chrono::seconds least_patience{10};
  const auto began = std::chrono::steady_clock::now();
  const size_t own = send_({id}, stop).bytes;
  if (!job_) return own;
  Deadline deadline(least_patience + std::chrono::ceil<std::chrono::seconds>(
                                         std::chrono::steady_clock::now() - began));
  const std::stop_callback on_stop(stop, [&] { deadline.expire(); });
  try {
    return send({id}, job_->member.size - 1, deadline.token()).bytes;
  } catch (const std::exception&) {
    return own;  // Their files go from the disk.
  }
}

void UploadCoordinator::publish(const MirrorProgress& progress) {
  ControlPlane::Lock held;
  if (job_) {
    held = job_->lock();
    job_->to_others(
        shared_->channel,
        packed("progress", progress.newest ? progress.newest->name() : "", progress.settled,
               progress.pruned, progress.failures, progress.error, progress.takeover,
               progress.is_gone, progress.lost ? progress.lost->name() : "", progress.damages,
               progress.is_claimed));
  }
  const std::scoped_lock lock(shared_->mutex);
  shared_->take(progress);
}

MirrorProgress UploadCoordinator::progress() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->progress;
}

bool UploadCoordinator::is_taken_over() const {
  return shared_->taken_over;
}

void UploadCoordinator::watch(bool awaits) {
  if (!job_ || job_->member.rank == 0) return;
  const ControlPlane::Lock held = job_->lock();
  const bool is_lost = awaits && job_->failure();
  job_->expect(shared_->channel, awaits && !is_lost);
  if (is_lost) fail<CheckpointError>("{}.", job_->failure().value_or(""));
}

}  // namespace dlrt
