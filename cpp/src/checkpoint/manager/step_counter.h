#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

namespace dlrt {

/// Which step a job is at, and whether that step is saved. `current` and `done` are thread safe.
class StepCounter {
 public:
  explicit StepCounter(std::optional<int64_t> max_steps) : max_steps_(max_steps) {}

  int64_t current() const { return current_; }
  /// `current`, unless an earlier step has been restored since.
  int64_t trained() const { return trained_; }
  std::optional<int64_t> max_steps() const { return max_steps_; }
  bool done() const { return max_steps_ && current_ >= *max_steps_; }
  /// Whether the script calls `step`, and not only `save`.
  bool is_stepped() const { return is_stepped_; }

  bool needs_final_save() const { return needs_final_save_; }
  bool is_saved() const { return saved_ == current(); }

  void move_to(int64_t step) { current_ = trained_ = step; }
  void note_step() { needs_final_save_ = is_stepped_ = true; }
  void note_restore(int64_t step, bool is_rollback) {
    current_ = step;
    if (!is_rollback) trained_ = step;
    needs_final_save_ = false;
  }
  void note_save() {
    needs_final_save_ = false;
    saved_ = current();
  }
  void note_lost_save() {
    needs_final_save_ = true;
    saved_.reset();
  }
  void require_final_save() { needs_final_save_ = true; }

 private:
  const std::optional<int64_t> max_steps_;
  std::atomic<int64_t> current_ = 0;
  int64_t trained_ = 0;
  std::optional<int64_t> saved_;
  bool is_stepped_ = false;
  bool needs_final_save_ = false;
};

}  // namespace dlrt
