#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dlrt/value.h"

namespace dlrt {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A loop over a loader has begun at the start of an epoch, or inside one; or has run to the end.
enum class EpochEvent { Started, Resumed, Ended };

/// What a CheckpointManager offers to each object of its state.
struct Registration {
  /// The tensors of the state's models, each named `<model>.<key>`.
  std::function<NamedTensors()> weights;
  /// `CheckpointManager::fence`, for as long as the manager lives.
  std::weak_ptr<const std::function<void()>> fence;
  /// For a loader to call, with its own address.
  std::weak_ptr<const std::function<void(const void* loader, EpochEvent)>> epoch;
  /// The addresses of the tensors of so many rows in the script's dicts and objects. If they change
  /// from step to step, the script keeps a batch there.
  std::function<std::vector<const void*>(int64_t rows)> tensors_of_rows;
};

/// What each rank of the saving job stored for one object.
struct SavedRanks {
  int count = 1;
  std::function<Value(int rank)> state_of;  ///< Its tensors have shapes but no data.
  int rank = 0;                             ///< This one, of the job that restores,
  int size = 1;                             ///< and how many that has.
};

/// Anything that a CheckpointManager saves. It is called only from the manager's caller.
class Stateful {
 public:
  /// What the manager may assume about the state. From `Model` to `InPlace`, a restore writes
  /// into the tensors that `state_dict` returned wherever they fit, and passes those same tensors
  /// to `load_state_dict`.
  enum class Role {
    Model,      ///< A flat dict whose keys, shapes and types must match the checkpoint's.
    Optimizer,  ///< The optimizer tree of docs/format.md.
    InPlace,    ///< Any tree.
    Other,      ///< Any tree; `load_state_dict` gets new tensors, and may keep them.
  };

  virtual ~Stateful() = default;

  virtual Value state_dict() const = 0;
  virtual void load_state_dict(const Value& state) = 0;

  virtual Role role() const { return Role::Other; }

  /// Why `saved` cannot be loaded, one line a reason. Its tensors have shapes but no data.
  virtual std::vector<std::string> mismatches(const Value& /*saved*/) const { return {}; }

  /// For an `Optimizer`: true promises that `CheckpointManager::fence` is called before its
  /// per-parameter tensors change, so that they can be copied in the background.
  virtual bool fenced() const { return false; }

  /// For a `Model`: its trainable tensors.
  /// For an `Optimizer`: those that its tree lists, in order. Their state is restored beside them.
  virtual std::vector<at::Tensor> parameters() const { return {}; }

  /// For a `Model`: this rank's part of those, and its buffers, by their keys. They are the model's
  /// own tensors and no aliases, so that the manager notices when other weights are loaded.
  virtual NamedTensors weights() const { return {}; }
  virtual NamedTensors buffers() const { return {}; }

  /// For a `Model`: the starts of the keys that modules load with code of their own. Where those
  /// do not match a checkpoint's, `load_state_dict` is tried before any weight is overwritten.
  virtual std::vector<std::string> self_loading_prefixes() const { return {}; }

  /// What a script may change outside a training step, such as a scheduler's state or an
  /// optimizer's groups. The manager follows it to keep resume points exact. It is nothing for an
  /// object that only training moves, such as a loader. A `Model`'s is a dict, which is saved too.
  virtual std::optional<Value> script_state() const {
    return role() > Role::Optimizer ? std::optional(state_dict()) : std::nullopt;
  }
  virtual void load_script_state(const Value& state) { load_state_dict(state); }

  /// What the script has chosen for an optimizer or a scheduler, in the form of `script_state`. It
  /// is read before the job's first restore. Where it differs from that of the job that saved, the
  /// new value replaces the restored one, and then `reschedule` is told whether there was any.
  virtual std::optional<Value> settings() const {
    return role() == Role::Optimizer ? script_state() : std::nullopt;
  }
  virtual void reschedule(bool /*has_new_settings*/) {}

  /// In a job of several ranks, state is taken to be the same on all of them, and is stored once.
  /// These say that the whole of it, or these entries of its dict, are each rank's own. A rank that
  /// the saving job did not have keeps the whole as it is, but gets rank 0's entries.
  virtual bool is_per_rank() const { return false; }
  virtual std::vector<std::string> per_rank_keys() const { return {}; }

  /// Whether it makes training give the same bits on any number of ranks.
  virtual bool is_elastic() const { return false; }

  /// Lets an object merge the per-rank entries of other ranks: returns what to load in place of
  /// `saved`, made of any parts of theirs. Only the tensors in it are read, and onto the CPU.
  virtual std::optional<Value> reshard(const Value& /*saved*/, const SavedRanks& /*ranks*/) const {
    return std::nullopt;
  }

  /// What a restore compares a checkpoint with, and writes into.
  virtual Value outline() const { return state_dict(); }
  /// The same as it will be once `saved` is loaded, for an object that grows in mid-run.
  /// `saved_settings` are those of the job that saved, or none.
  virtual Value outline_for(const Value& /*saved*/, const Value& /*saved_settings*/) {
    return outline();
  }

  /// Told that it is as the script built it: at the manager's construction, and again before the
  /// job's first restore.
  virtual void note_start() {}
  /// Called at the job's first step. Throws if a later job could not restore it.
  virtual void check_restorable() const {}

  /// Told by each manager that is given this object, at its construction.
  virtual void join(const Registration& /*registration*/) {}

  /// Told of each `step`; and with `true` before the run's final save, if no update has come since
  /// the last, and with `false` after it.
  virtual void note_step() {}
  virtual void set_ending(bool /*ending*/) {}
  /// Whether it needs one more step to know its state, as a loader that may be read ahead does.
  virtual bool is_unsure() const { return false; }

  /// Told before the save that opens an evaluation, and again when the evaluation ends.
  virtual void set_evaluating(bool /*evaluating*/) {}
};

/// A `Model` made of the tensors that `list` and `buffers` return each time they are called.
/// The buffers are each rank's own.
std::shared_ptr<Stateful> model_state(std::function<NamedTensors()> list,
                                      std::function<NamedTensors()> buffers = {});

/// `object`, with a state that is each rank's own.
std::shared_ptr<Stateful> per_rank(std::shared_ptr<Stateful> object);

/// A `Model` made of the parameters and buffers of a `torch::nn::Module`.
template <class Module>
std::shared_ptr<Stateful> module_state(const std::shared_ptr<Module>& module) {
  return model_state([module] { return module->named_parameters().pairs(); },
                     [module] { return module->named_buffers().pairs(); });
}

}  // namespace dlrt
