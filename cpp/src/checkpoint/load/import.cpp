#include "checkpoint/load/import.h"

#include <map>
#include <set>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/shard.h"
#include "checkpoint/load/dcp_layout.h"
#include "checkpoint/load/key_mapping.h"
#include "checkpoint/save/file_planner.h"
#include "support/optimizer_tree.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// Undefined for anything but a tensor or a shard of one.
at::Tensor local_tensor_in(const Value& value) {
  if (const auto shard = Shard::in(value)) return shard->local;
  return value.get_if<at::Tensor>() != nullptr ? value.as<at::Tensor>() : at::Tensor();
}

/// The same for two tensors only if they are one tied weight.
auto memory_of(const at::Tensor& tensor) {
  return std::tuple(tensor.const_data_ptr(), tensor.sizes().vec(), tensor.strides().vec(),
                    tensor.scalar_type());
}

bool has_data(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() && tensor.numel() > 0;
}

class Importer {
 public:
  Importer(Path path, const ImportedFile& file, const State& objects, const State& whole_state,
           const RenameKey& rename)
      : path_(std::move(path)),
        file_(file),
        objects_(objects),
        rename_(rename),
        mapping_(whole_state, rename) {}

  void arrange(const Value& tree) {
    if (dict_in(tree) == nullptr) {
      fail<CheckpointError>(
          "{} does not hold a dict. Load it with torch.load, and save its state_dict().",
          path_.string());
    }
    const Value named = mapping_.with_entry_names(entries_of(tree));
    const auto& entries = named.as<Value::Dict>();
    const bool has_entries = std::ranges::any_of(entries, [&](const auto& each) {
      return mapping_.object_named(path_part(each.first)) != nullptr;
    });
    if (!has_entries && entries.size() == 1 && dict_in(entries[0].second) != nullptr)
      return arrange(entries[0].second);

    Value::Dict state;
    Value::Dict weights;  // At the top, as in a plain state_dict.
    for (const auto& [key, value] : entries) {
      const std::string name = path_part(key);
      if (name == "step" || name == "global_step") take_step(value);
      if (mapping_.object_named(name) == nullptr &&
          (value.get_if<at::Tensor>() != nullptr || name.ends_with("_extra_state"))) {
        weights.emplace_back(name, value);
      } else {
        state.emplace_back(name, Value());  // Those that stay so are only for a message.
      }
    }
    const bool is_flat = !has_entries && weights.size() > state.size();
    if (const auto* model =
            is_flat || weights.size() > 1 ? model_for_loose_weights(named, is_flat) : nullptr) {
      state.emplace_back(model->first, converted_model(model->first, *model->second, weights));
      if (is_flat) only_model = model->first;
    }
    State in_order = objects_;  // Models first, since an optimizer is checked against them.
    std::ranges::stable_sort(in_order, {}, [](const auto& each) { return each.second->role(); });
    for (const auto& [name, object] : in_order) {
      const Value* saved = named.find(name);
      if (saved == nullptr) continue;
      const auto slot =
          std::ranges::find(state, name, [](const auto& each) { return path_part(each.first); });
      slot->second = converted(name, *object, mapping_.with_keys(*object, *saved));
    }
    manifest.state = with_references(state, [](const std::string&) { return std::nullopt; });
    manifest.ranks = Value::List(1, Value::Dict());
  }

  Manifest manifest;
  std::vector<at::Tensor> tensors;  ///< For each of the manifest's.
  std::optional<std::string> only_model;

 private:
  at::Tensor with_data(const at::Tensor& tensor) const {
    if (!tensor.is_meta() || !file_.read) return tensor;
    return file_.read(tensor, std::vector<int64_t>(tensor.dim()), tensor.sizes().vec());
  }

  void take_step(const Value& value) {
    const auto* tensor = value.get_if<at::Tensor>();
    const bool is_number =
        tensor != nullptr ? tensor->numel() == 1
                          : value.get_if<int64_t>() != nullptr || value.get_if<double>() != nullptr;
    const double step = is_number ? number_in(tensor != nullptr ? with_data(*tensor) : value) : -1;
    if (step >= 0 && step <= static_cast<double>(max_step))
      manifest.step = static_cast<int64_t>(step);
  }

  const State::value_type* model_for_loose_weights(const Value& entries, bool is_flat) const {
    std::vector<const State::value_type*> models;
    for (const auto& each : objects_) {
      if (each.second->role() == Stateful::Role::Model && entries.find(each.first) == nullptr)
        models.push_back(&each);
    }
    if (is_flat && models.size() != 1) {
      fail<CheckpointError>(
          "{} holds the weights of one model, and the state has {} models. Name one with only=.",
          path_.string(), models.size());
    }
    return models.size() == 1 ? models.front() : nullptr;
  }

  /// A floating-point tensor is loaded as the type that `type_at` gives for its path, if any.
  Value with_references(
      const Value& tree,
      const std::function<std::optional<c10::ScalarType>(const std::string&)>& type_at) {
    return rewrite(
        tree, "", [&](const std::string& where, const Value& node) -> std::optional<Value> {
          const auto* tensor = node.get_if<at::Tensor>();
          if (tensor == nullptr) return std::nullopt;
          if (stored_type(tensor->scalar_type()) == nullptr) {
            fail<CheckpointError>("{} holds a tensor of type {}, which dlrt cannot load",
                                  path_.string(), c10::toString(tensor->scalar_type()));
          }
          if (tensor->is_meta() && !file_.read) {
            fail<CheckpointError>(
                "{} holds a tensor that was saved on the meta device, with no data",
                path_.string());
          }
          TensorRecord& record = manifest.tensors.emplace_back(record_of(where, *tensor));
          record.device = "cpu";
          const std::optional<c10::ScalarType> wanted = type_at(where);
          // An 8-bit float means nothing without its scale.
          if (wanted && c10::isFloatingType(*wanted) && tensor->is_floating_point() &&
              tensor->element_size() > 1 && c10::elementSize(*wanted) > 1)
            record.dtype = *wanted;
          tensors.push_back(*tensor);
          return reference(tensor_tag, tensors.size() - 1);
        });
  }

  Value converted(const std::string& name, const Stateful& object, const Value& saved) {
    if (object.role() == Stateful::Role::Model)
      return dict_in(saved) != nullptr ? converted_model(name, object, entries_of(saved)) : saved;
    const Value live = object.outline();
    // Lightning keeps optimizers and schedulers in lists.
    const auto* list = saved.get_if<Value::List>();
    const Value& tree =
        list != nullptr && list->size() == 1 && dict_in(live) != nullptr ? list->front() : saved;
    if (object.role() != Stateful::Role::Optimizer)
      return file_.read ? with_dcp_keys_undone(tree, live) : tree;
    const Value nested = with_optimizer_nested(tree, OptimizerTree::from(live), rename_);
    return OptimizerTree::is_torch_form(nested) ? converted_optimizer(name, object, nested) : tree;
  }

  Value converted_model(const std::string& name, const Stateful& model, const Value::Dict& saved) {
    const Value outline = model.outline();
    std::map<std::string, at::Tensor> live;
    for (const auto& [key, value] : outline.as<Value::Dict>()) {
      live[path_part(key)] = local_tensor_in(value);
      live_order_.push_back(name + "." + path_part(key));
    }

    Value::Dict result;
    std::set<std::string> given;
    std::map<decltype(memory_of({})), std::tuple<std::string, Value, Value>> by_memory;
    for (const auto& [saved_key, value] : saved) {
      const std::string key = without_wrappers(
          path_part(saved_key), [&](const std::string& each) { return live.contains(each); });
      if (!given.insert(key).second) {
        fail<CheckpointError>("{} has {} twice. Use rename= to leave one out.", path_.string(),
                              key);
      }
      saved_order_.push_back(fmt::format("{}.{}", name, key));
      const at::Tensor own = live.contains(key) ? live[key] : at::Tensor();
      result.emplace_back(key, with_references(value, [&](const std::string& where) {
                            return own.defined() && where.empty() ? std::optional(own.scalar_type())
                                                                  : std::nullopt;
                          }));
      if (!has_data(own)) continue;
      const auto [first, is_new] =
          by_memory.try_emplace(memory_of(own), key, value, result.back().second);
      if (!is_new && differ(std::get<1>(first->second), value)) {
        fail<CheckpointError>(
            "{} and {} are tied in the model, but differ in {}. Untie them, or use rename= to "
            "leave one out.",
            std::get<0>(first->second), key, path_.string());
      }
    }
    for (const auto& [key, own] : live) {
      if (!given.contains(key) && has_data(own) && by_memory.contains(memory_of(own)))
        result.emplace_back(key, std::get<2>(by_memory[memory_of(own)]));
    }
    return result;
  }

  bool differ(const Value& first, const Value& second) const {
    const auto* a = first.get_if<at::Tensor>();
    const auto* b = second.get_if<at::Tensor>();
    if (a == nullptr || b == nullptr ||
        (has_data(*a) && has_data(*b) && memory_of(*a) == memory_of(*b)))
      return false;
    return !differences(with_data(*a), with_data(*b)).empty();
  }

  /// Numbers stand for the same parameters only if those are in the order that they were saved in.
  void require_same_order(const std::string& name, const OptimizerTree& live) const {
    std::set<std::string> compared;
    const std::set<std::string> saved(saved_order_.begin(), saved_order_.end());
    for (const OptimizerTree::Parameter& each : live.parameters) {
      const std::string key = OptimizerTree::state_dict_name(each.name);
      if (saved.contains(key)) compared.insert(key);
    }
    const auto among = [&](std::vector<std::string> order) {
      std::erase_if(order, [&](const std::string& each) { return !compared.contains(each); });
      return order;
    };
    if (among(saved_order_) == among(live_order_)) return;
    fail<CheckpointError>(
        "cannot restore \"{}\" from {}: it was saved without parameter names, and the model's "
        "parameters are now in a different order. "
        "Nothing was changed. Define the layers in their old order, or leave the optimizer out "
        "with only=.",
        name, path_.string());
  }

  Value converted_optimizer(const std::string& name, const Stateful& object, const Value& tree) {
    const OptimizerTree live = OptimizerTree::from(object.outline());
    // Only torch.save keeps the order of a model's keys, and its tensors need no reader.
    if (!OptimizerTree::has_names(tree) && !file_.read) require_same_order(name, live);
    const std::vector<at::Tensor> parameters = object.parameters();
    std::map<std::string, c10::ScalarType> types;
    for (size_t i = 0; i < std::min(parameters.size(), live.parameters.size()); ++i)
      types[live.parameters[i].name] = parameters[i].scalar_type();
    OptimizerTree saved;
    try {
      saved = OptimizerTree::from_torch_form(tree, live, rename_);
    } catch (const Error&) {
      return tree;  // The check of compatibility says why, and heeds `strict`.
    }
    for (auto& [parameter, moments] : saved.state) {
      const auto type = types.find(path_part(parameter));
      // As torch's load_state_dict casts them.
      moments = with_references(moments, [&](const std::string& where) {
        return type != types.end() && where != "/step" ? std::optional(type->second) : std::nullopt;
      });
    }
    return saved.to_value();
  }

  const Path path_;
  const ImportedFile& file_;
  const State& objects_;
  const RenameKey& rename_;
  KeyMapping mapping_;
  // The models' tensors, each as `<model>.<key>`.
  std::vector<std::string> saved_order_;
  std::vector<std::string> live_order_;
};

}  // namespace

ImportedCheckpoint import_checkpoint(FileSystem& disk, const Path& path, const ImportedFile& file,
                                     const State& objects, const State& whole_state,
                                     const RenameKey& rename) {
  Importer importer(path, file, objects, whole_state, rename);
  importer.arrange(file.tree);
  auto read = [file, tensors = std::move(importer.tensors)](size_t index,
                                                            const std::vector<int64_t>& offset,
                                                            const std::vector<int64_t>& shape) {
    at::Tensor box = tensors[index];
    if (box.is_meta()) return file.read(box, offset, shape);
    for (int64_t dim = 0; dim < box.dim(); ++dim) box = box.narrow(dim, offset[dim], shape[dim]);
    return box;
  };
  return {
      std::make_unique<CheckpointReader>(disk, path, std::move(importer.manifest), std::move(read)),
      importer.only_model};
}

}  // namespace dlrt
