#include "checkpoint/load/import.h"

#include <map>

#include "checkpoint/format/dtypes.h"
#include "checkpoint/format/shard.h"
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

/// `key` without the wrappers' parts, if that is what makes it one of the model's.
std::string unwrapped_key(const std::string& key,
                          const std::function<bool(const std::string&)>& is_known) {
  if (is_known(key)) return key;
  constexpr std::string_view compiled = "_orig_mod.";
  constexpr std::string_view parallel = "module.";
  std::string bare = key;
  for (size_t at = 0; (at = bare.find(compiled)) != std::string::npos;)
    bare.erase(at, compiled.size());
  while (!is_known(bare) && bare.starts_with(parallel)) bare.erase(0, parallel.size());
  return is_known(bare) ? bare : key;
}

class Importer {
 public:
  Importer(Path path, const State& objects, const RenameKey& rename, bool can_read_meta)
      : path_(std::move(path)),
        can_read_meta_(can_read_meta),
        objects_(objects),
        rename_(rename),
        mapping_(objects, rename) {}

  void arrange(const Value& tree) {
    if (dict_in(tree) == nullptr) {
      fail<CheckpointError>(
          "{} does not hold a dict. Load it with torch.load, and save its state_dict().",
          path_.string());
    }
    const Value named = mapping_.with_entry_names(entries_of(tree));
    const auto& entries = named.as<Value::Dict>();
    const auto is_entry = [&](const auto& each) {
      return mapping_.object_named(path_part(each.first)) != nullptr;
    };
    const bool has_entries = std::ranges::any_of(entries, is_entry);
    if (!has_entries && entries.size() == 1 && dict_in(entries[0].second) != nullptr)
      return arrange(entries[0].second);

    Value::Dict state;
    Value::Dict weights;  // At the top, as in a plain state_dict.
    for (const auto& [key, value] : entries) {
      const std::string name = path_part(key);
      const auto* number = value.get_if<int64_t>();
      if (number != nullptr && *number >= 0 && *number <= max_step &&
          (name == "step" || name == "global_step"))
        manifest.step = *number;
      if (const Stateful* object = mapping_.object_named(name)) {
        state.emplace_back(name, converted(*object, mapping_.with_keys(*object, value)));
      } else if (value.get_if<at::Tensor>() != nullptr || name.ends_with("_extra_state")) {
        weights.emplace_back(name, value);
      } else {
        state.emplace_back(name, Value());  // For the message about an entry that is missing.
      }
    }
    const bool is_flat = !has_entries && weights.size() > state.size();
    if (is_flat || weights.size() > 1) {
      if (const auto* model = model_for_loose_weights(named, is_flat)) {
        state.emplace_back(model->first, converted(*model->second, weights));
        if (is_flat) only_model = model->first;
      }
    }
    manifest.state = with_references(state, [](const std::string&) { return std::nullopt; });
    manifest.ranks = Value::List(1, Value::Dict());
  }

  Manifest manifest;
  std::vector<at::Tensor> tensors;  ///< For each of the manifest's.
  std::optional<std::string> only_model;

 private:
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
          if (tensor->is_meta() && !can_read_meta_) {
            fail<CheckpointError>(
                "{} holds a tensor that was saved on the meta device, with no data",
                path_.string());
          }
          TensorRecord& record = manifest.tensors.emplace_back(record_of(where, *tensor));
          record.device = "cpu";
          const std::optional<c10::ScalarType> wanted = type_at(where);
          // An 8-bit float means nothing without its scale.
          if (wanted && c10::isFloatingType(*wanted) && tensor->is_floating_point() &&
              tensor->element_size() > 1)
            record.dtype = *wanted;
          tensors.push_back(*tensor);
          return reference(tensor_tag, tensors.size() - 1);
        });
  }

  Value converted(const Stateful& object, const Value& tree) {
    if (object.role() == Stateful::Role::Model && dict_in(tree) != nullptr)
      return converted_model(object.outline(), entries_of(tree));
    if (object.role() == Stateful::Role::Optimizer && OptimizerTree::is_torch_form(tree))
      return converted_optimizer(object, tree);
    return tree;
  }

  Value converted_model(const Value& outline, const Value::Dict& saved) {
    std::map<std::string, at::Tensor> live;
    for (const auto& [key, value] : outline.as<Value::Dict>())
      live[path_part(key)] = local_tensor_in(value);
    const auto identity = [](const at::Tensor& tensor) {
      return std::pair(tensor.const_data_ptr(), tensor.sizes().vec());
    };
    const auto has_data = [](const at::Tensor& tensor) {
      return tensor.defined() && tensor.has_storage() && !tensor.is_meta() && tensor.numel() > 0;
    };

    Value::Dict result;
    std::map<std::pair<const void*, std::vector<int64_t>>, Value> by_memory;
    std::map<std::string, at::Tensor> missing = live;
    for (const auto& [saved_key, value] : saved) {
      const std::string key = unwrapped_key(
          path_part(saved_key), [&](const std::string& each) { return live.contains(each); });
      const at::Tensor own = live.contains(key) ? live[key] : at::Tensor();
      result.emplace_back(key, with_references(value, [&](const std::string& where) {
                            return own.defined() && where.empty() ? std::optional(own.scalar_type())
                                                                  : std::nullopt;
                          }));
      missing.erase(key);
      if (has_data(own)) by_memory.emplace(identity(own), result.back().second);
    }
    for (const auto& [key, own] : missing) {
      if (has_data(own) && by_memory.contains(identity(own)))
        result.emplace_back(key, by_memory[identity(own)]);
    }
    return result;
  }

  /// DCP lists an optimizer's parameters by their keys in the model.
  Value with_renamed_parameters(const Value& tree) const {
    if (!rename_) return tree;
    const auto renamed = [&](const Value& id) {
      const auto* key = id.get_if<std::string>();
      const bool is_number =
          key == nullptr || key->find_first_not_of("0123456789") == std::string::npos;
      return is_number ? id : Value(rename_(*key).value_or(*key));
    };
    return rewrite(
        tree, "", [&](const std::string& where, const Value& node) -> std::optional<Value> {
          if (where == "/state" && dict_in(node) != nullptr) {
            Value::Dict moments = entries_of(node);
            for (auto& [id, value] : moments) id = renamed(id);
            return moments;
          }
          return where.find("/params/") != std::string::npos ? std::optional(renamed(node))
                                                             : std::nullopt;
        });
  }

  Value converted_optimizer(const Stateful& object, const Value& tree) {
    const OptimizerTree live = OptimizerTree::from(object.outline());
    const std::vector<at::Tensor> parameters = object.parameters();
    std::map<std::string, c10::ScalarType> types;
    for (size_t i = 0; i < std::min(parameters.size(), live.parameters.size()); ++i)
      types[live.parameters[i].name] = parameters[i].scalar_type();
    OptimizerTree saved = OptimizerTree::from_torch_form(with_renamed_parameters(tree), live);
    for (auto& [name, moments] : saved.state) {
      const auto type = types.find(path_part(name));
      // As torch's load_state_dict casts them.
      moments = with_references(moments, [&](const std::string& where) {
        return type != types.end() && where != "/step" ? std::optional(type->second) : std::nullopt;
      });
    }
    return saved.to_value();
  }

  const Path path_;
  const bool can_read_meta_;
  const State& objects_;
  const RenameKey& rename_;
  const KeyMapping mapping_;
};

}  // namespace

ImportedCheckpoint import_checkpoint(FileSystem& disk, const Path& path, const ImportedFile& file,
                                     const State& objects, const RenameKey& rename) {
  Importer importer(path, objects, rename, file.read != nullptr);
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
