#include "checkpoint/load.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "checkpoint/fit.h"
#include "checkpoint/placement.h"
#include "checkpoint/reader.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Gives a manifest's trees their tensors, in two steps: first stand-ins that have only a shape,
/// and then, for those that will be loaded, a tensor that the reader fills.
class Binder {
 public:
  Binder(const Stored& checkpoint, Staging& staging)
      : reader(checkpoint.disk, checkpoint.path, checkpoint.manifest, staging),
        records_(checkpoint.manifest.tensors),
        bound_(records_.size()) {}

  Value with_stand_ins(const Value& tree, const std::string& name) {
    return rewrite(tree, name, [&](const std::string&, const Value& node) -> std::optional<Value> {
      const auto* tagged = node.get_if<Value::Tagged>();
      if (tagged == nullptr || tagged->tag != tensor_tag) return std::nullopt;
      const auto index = static_cast<size_t>(tagged->items[0].as<int64_t>());
      const TensorRecord& record = records_[index];
      at::Tensor stand_in = at::detail::empty_meta(record.shape, record.dtype);
      stand_ins_.emplace(stand_in.unsafeGetTensorImpl(), std::pair(stand_in, index));
      return stand_in;
    });
  }

  /// Each stand-in becomes the tensor at the same path of `live` if that fits, or else a new one.
  Value with_tensors(const Value& tree, const Value& live, const Placement& placement = {}) {
    std::unordered_map<std::string, at::Tensor> targets;
    rewrite(live, "", [&](const std::string& path, const Value& node) -> std::optional<Value> {
      if (const auto* tensor = node.get_if<at::Tensor>()) targets.emplace(path, *tensor);
      return std::nullopt;
    });
    return rewrite(tree, "", [&](const std::string& path, const Value& node) {
      const auto* tensor = node.get_if<at::Tensor>();
      const auto stand_in = stand_ins_.find(tensor ? tensor->unsafeGetTensorImpl() : nullptr);
      if (stand_in == stand_ins_.end()) return std::optional<Value>();
      const size_t index = stand_in->second.second;
      if (!bound_[index].defined()) {
        const auto target = targets.find(path);
        if (target != targets.end() && claim(target->second, records_[index], &live)) {
          bound_[index] = target->second;
          reader.read_into(index, target->second);
        } else {
          bound_[index] = reader.read_new(index, placement.device_for(path, records_[index]));
        }
      }
      return std::optional<Value>(bound_[index]);
    });
  }

  Reader reader;

 private:
  /// Live tensors may share memory that the saved ones did not, as when a dict of best weights
  /// starts out as the model's own. So a storage goes to one object, and a tensor is filled once.
  bool claim(const at::Tensor& live, const TensorRecord& record, const Value* owner) {
    return live.layout() == c10::kStrided && !live.is_meta() && live.sizes() == record.shape &&
           live.scalar_type() == record.dtype && live.is_non_overlapping_and_dense() &&
           owners_.emplace(live.storage().data(), owner).first->second == owner &&
           claimed_.emplace(live.const_data_ptr(), live.numel()).second;
  }

  const std::vector<TensorRecord>& records_;
  std::vector<at::Tensor> bound_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, size_t>> stand_ins_;
  std::unordered_map<const void*, const Value*> owners_;
  std::set<std::pair<const void*, int64_t>> claimed_;
};

struct Load {
  Stateful* object;
  Value live;
  Value state;
};

}  // namespace

void load_objects(const Stored& checkpoint, const State& objects, Stateful* random, bool strict,
                  Staging& staging) {
  using Role = Stateful::Role;
  Binder binder(checkpoint, staging);
  std::vector<Load> loads;
  std::vector<std::string> warnings;
  for (const auto& [name, object] : objects) {
    Value live = object->role() == Role::Other ? Value() : object->state_dict();
    Fit fit{.problems = {"The checkpoint holds nothing of that name."}};
    if (const Value* saved = checkpoint.manifest.state.find(name)) {
      fit = fit_state(*object, live, binder.with_stand_ins(*saved, name));
    }
    if (!fit.problems.empty()) {
      const std::string subject = fmt::format("\"{}\" from {}", name, checkpoint.path.string());
      if (strict) {
        fail<CheckpointError>(
            "cannot restore {}:{}\n  Nothing was changed. To load the rest, pass strict=False.",
            subject, indented(fit.problems));
      }
      warnings.push_back(fmt::format("{} {}:{}", fit.state ? "restored what fits of" : "skipped",
                                     subject, indented(fit.problems)));
    }
    if (fit.state) loads.push_back({object.get(), std::move(live), *std::move(fit.state)});
  }

  // Objects that nothing could check are loaded first, so that if one refuses its state, the
  // weights are still untouched. Models come next, and so have first claim on shared memory.
  std::ranges::stable_sort(loads, {}, [](const Load& load) {
    return std::pair(load.object->role() != Role::Other, load.object->role());
  });
  for (Load& load : loads) {
    load.state = binder.with_tensors(load.state, load.live, Placement(*load.object, load.live));
  }
  if (random != nullptr) {
    const Value& saved = checkpoint.manifest.ranks.as<Value::List>().front().at("random");
    loads.push_back({random, {}, binder.with_tensors(binder.with_stand_ins(saved, "random"), {})});
  }

  binder.reader.verify();
  auto load = loads.begin();
  for (; load != loads.end() && load->object != random && load->object->role() == Role::Other;
       ++load) {
    load->object->load_state_dict(load->state);
  }
  binder.reader.apply();
  for (; load != loads.end(); ++load) load->object->load_state_dict(load->state);
  for (const std::string& warning : warnings) send_warning(warning);
}

Value load_tree(const Stored& checkpoint, Staging& staging) {
  Binder binder(checkpoint, staging);
  Value::Dict state;
  for (const auto& [name, tree] : checkpoint.manifest.state.as<Value::Dict>()) {
    state.emplace_back(name, binder.with_tensors(binder.with_stand_ins(tree, path_part(name)), {}));
  }
  binder.reader.verify();
  return state;
}

}  // namespace dlrt
