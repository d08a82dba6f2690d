#include "checkpoint/load/state_loader.h"

#include <algorithm>

#include "checkpoint/load/key_mapping.h"
#include "checkpoint/load/selection.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

CheckpointReader::View renamed_view(CheckpointReader& checkpoint, int rank, KeyMapping& mapping) {
  CheckpointReader::View view = checkpoint.view(rank);
  Value::Dict state = mapping.with_entry_names(view.state).as<Value::Dict>();
  for (auto& [name, tree] : state) {
    if (const Stateful* object = mapping.object_named(path_part(name)))
      tree = mapping.with_keys(*object, tree);
  }
  view.state = std::move(state);
  view.script = mapping.with_entry_names(view.script);
  return view;
}

/// `dlrt.save(model.state_dict(), path)` makes each tensor an entry. Those are the one model's.
void name_loose_weights(Value& state, const State& objects) {
  const auto& entries = state.as<Value::Dict>();
  const auto is_model = [](const auto& each) {
    return each.second->role() == Stateful::Role::Model;
  };
  const auto is_tensor = [](const auto& each) {
    return referent(tensor_tag, each.second).has_value();
  };
  const auto is_saved = [&](const auto& each) { return state.find(each.first) != nullptr; };
  if (entries.empty() || !std::ranges::all_of(entries, is_tensor) ||
      std::ranges::any_of(objects, is_saved) || std::ranges::count_if(objects, is_model) != 1)
    return;
  state = Value::Dict{{std::ranges::find_if(objects, is_model)->first, state}};
}

}  // namespace

StateLoader::StateLoader(CheckpointReader& checkpoint, const RankGroup& ranks, const State& objects,
                         Stateful* random, ScriptStart& start, const Matching& matching,
                         Staging& staging)
    : path_(checkpoint.path),
      strict_(matching.strict),
      is_source_(matching.is_source),
      load_planner_(checkpoint, staging, ranks.size() > 2),
      random_(random),
      start_(start) {
  const int rank = ranks.rank();
  const bool is_new_rank = rank >= checkpoint.ranks();
  KeyMapping mapping(objects, matching.rename);
  const auto view_of = [&](int each) {
    CheckpointReader::View view =
        matching.rename ? renamed_view(checkpoint, each, mapping) : checkpoint.view(each);
    name_loose_weights(view.state, objects);
    return view;
  };
  const CheckpointReader::View saved = view_of(is_new_rank ? 0 : rank);
  for (const auto& [name, object] : objects) {
    if (is_new_rank && object->is_per_rank()) {
      warnings_.push_back(
          fmt::format("rank {} did not restore \"{}\", which is per rank: the checkpoint was saved "
                      "by only {} rank(s).",
                      rank, name, checkpoint.ranks()));
      continue;
    }
    Load load = plan(name, *object, saved);
    if (!load.compatibility.state) continue;
    const auto state_of = [&](int each) {
      return load_planner_.with_stand_ins(view_of(each).state.at(load.name), load.name);
    };
    if (auto merged = object->reshard(*load.compatibility.state,
                                      {checkpoint.ranks(), state_of, rank, ranks.size()})) {
      load.compatibility.state = std::move(merged);
      load.is_resharded = true;
    }
    loads_.push_back(std::move(load));
  }
  if (is_source_) require_some_weights(objects);

  // Objects that nothing could check are loaded first, so that if one refuses its state, the
  // weights are still untouched. Models come next, and so have first claim on shared memory.
  std::ranges::stable_sort(loads_, {}, [](const Load& load) {
    return std::pair(load.object->role() != Stateful::Role::Other, load.object->role());
  });
  for (Load& load : loads_) bind(load, is_new_rank);
  // Another rank's random state would give two ranks the same draws, which only an elastic run
  // wants.
  const bool is_elastic =
      std::ranges::any_of(objects, [](const auto& each) { return each.second->is_elastic(); });
  if (random != nullptr && (!is_new_rank || is_elastic))
    random_state_ =
        load_planner_.with_tensors(load_planner_.with_stand_ins(saved.random, "random"), {});
  load_planner_.reader.verify();
}

StateLoader::Load StateLoader::plan(const std::string& name, Stateful& object,
                                    const CheckpointReader::View& saved) {
  Load load{name, &object};
  if (const Value* stored = saved.state.find(name)) {
    const Value* record = saved.script.find(name);
    const Value* settings = record != nullptr ? record->find("settings") : nullptr;
    if (record != nullptr) load.record = *record;
    Value tree = load_planner_.with_stand_ins(*stored, name);
    // A module's state_dict() that was saved as a plain value.
    if (object.role() == Stateful::Role::Model && dict_in(tree) != nullptr)
      tree = Value::Dict(entries_of(tree));
    load.live = load_planner_.with_whole_shapes(
        object.outline_for(tree, settings != nullptr ? *settings : Value()));
    load.compatibility =
        check_compatibility(object, object.role() == Stateful::Role::Other ? Value() : load.live,
                            start_.with_new_keys(name, tree, load.live, record));
  } else {
    load.compatibility.problems = {fmt::format(
        "The checkpoint has no entry with that name. It has {}.", listed_keys(saved.state))};
  }
  refuse_or_warn(name, load.compatibility.problems, load.compatibility.state.has_value());
  return load;
}

void StateLoader::refuse_or_warn(const std::string& name, const std::vector<std::string>& problems,
                                 bool loads_the_rest) {
  if (problems.empty()) return;
  const std::string subject = fmt::format("\"{}\" from {}", name, path_);
  if (strict_) {
    fail<CheckpointError>(
        "cannot restore {}:{}\n  Nothing was changed. {}To load the rest, pass strict=False.",
        subject, indented(problems), is_source_ ? "If the names differ, pass rename=. " : "");
  }
  warnings_.push_back(
      fmt::format("{} {}:{}", loads_the_rest ? "restored only the matching parts of" : "skipped",
                  subject, indented(problems)));
}

/// Or else the run would start from random weights, and its checkpoints would then hide the source.
void StateLoader::require_some_weights(const State& objects) const {
  const auto is_model = [](const auto& each) {
    return each.second->role() == Stateful::Role::Model;
  };
  const auto has_weights = [](const Load& load) {
    return load.compatibility.matches > 0 || load.compatibility.proposal;
  };
  if (warnings_.empty() || std::ranges::none_of(objects, is_model) ||
      std::ranges::any_of(loads_, has_weights))
    return;
  const std::string& first = warnings_.front();
  fail<CheckpointError>(
      "no tensor in {} matches the model:{}\n  Nothing was changed. If the names differ, pass "
      "rename=.",
      path_, first.substr(std::min(first.find('\n'), first.size())));
}

void StateLoader::bind(Load& load, bool is_new_rank) {
  const bool in_place = load.object->role() != Stateful::Role::Other;
  const Placement placement =
      load.is_resharded ? Placement() : Placement(*load.object, in_place ? load.live : Value());
  for (std::optional<Value>* tree : {&load.compatibility.state, &load.compatibility.proposal}) {
    if (*tree) *tree = load_planner_.with_tensors(**tree, load.live, in_place, placement);
  }
  if (load.object->role() != Stateful::Role::Model || random_ == nullptr ||
      !load.object->script_state())
    return;
  const Value* changed = load.record ? load.record->find("state") : nullptr;
  Value::Dict entries = changed != nullptr ? changed->as<Value::Dict>() : Value::Dict();
  if (is_new_rank) {
    const std::vector<std::string> own = load.object->per_rank_keys();
    std::erase_if(entries, [&](const auto& each) {
      return std::ranges::count(own, path_part(each.first)) > 0;
    });
  }
  load.script_state =
      load_planner_.with_tensors(load_planner_.with_stand_ins(std::move(entries), load.name), {});
}

/// The tensors that are filled in place still have the model's own values, so it loses none.
void StateLoader::ask_modules(Load& load) {
  try {
    load.object->load_state_dict(load.compatibility.proposal.value_or(Value()));
    load.compatibility.state = load.compatibility.proposal;
  } catch (const std::exception& error) {
    const std::string_view said = error.what();
    load.compatibility.doubts.push_back(fmt::format(
        "The model's own load_state_dict refused it: {:.400}", said.substr(0, said.find("\n\n"))));
    if (strict_) {
      fail<CheckpointError>(
          "cannot restore \"{}\" from {}:{}\n  To load the rest, pass strict=False.", load.name,
          path_, indented(load.compatibility.doubts));
    }
    refuse_or_warn(load.name, load.compatibility.doubts, /*loads_the_rest=*/true);
  }
}

void StateLoader::apply() {
  const auto load_if = [&](bool is_unchecked) {
    for (const Load& load : loads_) {
      if ((load.object->role() == Stateful::Role::Other) != is_unchecked) continue;
      load.object->load_state_dict(load.compatibility.state.value_or(Value()));
      if (load.script_state) load.object->load_script_state(*load.script_state);
    }
  };
  for (Load& load : loads_) {
    if (load.compatibility.proposal) ask_modules(load);
  }
  load_if(/*is_unchecked=*/true);
  load_planner_.reader.apply();
  load_if(/*is_unchecked=*/false);
  if (random_state_) random_->load_state_dict(*random_state_);
  for (const Load& load : loads_)
    start_.compare_settings(load.name, load.record ? &*load.record : nullptr);
  for (const std::string& warning : warnings_) send_warning(warning);
}

Value load_tree(CheckpointReader& checkpoint, Staging& staging,
                const std::optional<std::vector<std::string>>& only) {
  LoadPlanner load_planner(checkpoint, staging, /*has_many_peers=*/false);
  const auto bound = [&](const Value& tree) {
    return load_planner.with_tensors(load_planner.with_stand_ins(tree, ""), {});
  };
  const CheckpointReader::View first = checkpoint.view(0);
  const std::string subject = checkpoint.path.filename();
  Value::Dict result{
      {"step", checkpoint.manifest.step},
      {"state", bound(only ? selected_parts(first.state, *only, subject) : first.state)}};

  Value::Dict others;
  for (int rank = 1; !only && rank < checkpoint.ranks(); ++rank) {
    others.emplace_back(rank, bound(checkpoint.view(rank).own));
  }
  if (!others.empty()) result.emplace_back("ranks", std::move(others));
  load_planner.reader.verify();
  return result;
}

void verify_all(CheckpointReader& checkpoint, Staging& staging) {
  for (int rank = 0; rank < checkpoint.ranks(); ++rank) checkpoint.view(rank);
  TensorReader reader(checkpoint, staging, /*has_many_peers=*/false);
  for (size_t index = 0; index < checkpoint.manifest.tensors.size(); ++index) {
    const std::vector<int64_t>& shape = checkpoint.manifest.tensors[index].shape;
    checkpoint.chunks_in(index, std::vector<int64_t>(shape.size()), shape);  // Finds its pieces.
    reader.check(index);
  }
  reader.verify();
}

}  // namespace dlrt
