#pragma once

#include <set>
#include <string>
#include <vector>

#include "dlrt/checkpoint.h"

namespace dlrt {

/// Keeps the trained weights for a run's final save, when the script has loaded others over them,
/// such as an average. Nobody knows which step is the last, so at each it copies all of a small
/// model, and of a large one a few bytes of each tensor. It never waits for a device at a step.
class WeightGuard {
 public:
  explicit WeightGuard(const State& state) : state_(state) {}

  /// The weights are the trained ones now. After a restore, a sample will do.
  void note_step();
  void note_restore();
  /// An optimizer is about to change them, which is no replacement.
  void note_update() { mode_ = Mode::Off; }
  /// Other weights are about to be loaded.
  void keep_all();
  void clear();

  /// The name of a model whose weights are not as they were noted, or an empty text.
  std::string replaced() const;
  bool can_put_back() const;
  /// Runs `work` with the noted weights in the models.
  void with_noted_weights(const std::function<void()>& work) const;

 private:
  enum class Mode { Off, Sample, Whole, Kept };
  using Key = std::pair<size_t, std::string>;
  struct Watched {
    size_t model = 0;  ///< An index in the state.
    std::string key;
    at::Tensor tensor;
    bool is_buffer = false;
    const void* address = nullptr;  ///< Of the data that `sample` is a view of.
    at::Tensor sample;
  };

  void find_tensors();
  void copy(Mode mode);
  /// The tensors that the models have now under the same keys, and whether they have gained any.
  std::pair<std::vector<at::Tensor>, bool> present_tensors() const;

  const State& state_;
  std::vector<Watched> watched_;
  std::set<Key> remade_;
  bool is_small_ = false;
  int64_t steps_ = 0;
  Mode mode_ = Mode::Off;
  std::vector<at::Tensor> copies_;  ///< For each of `watched_`: all of it, or its sample.
};

/// The first of a manifest's tensor names that is a trainable weight of `state`, or an empty text.
/// With `checks_live_weights`, only one that holds NaN or +infinity now.
std::string first_trainable(const State& state, const std::vector<std::string>& names,
                            bool checks_live_weights);

}  // namespace dlrt
