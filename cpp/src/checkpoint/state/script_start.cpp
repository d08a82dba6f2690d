#include "checkpoint/state/script_start.h"

#include <algorithm>
#include <set>

#include "checkpoint/state/new_keys.h"
#include "checkpoint/state/script_state.h"
#include "support/report.h"
#include "support/tree.h"

namespace dlrt {
namespace {

/// The last key of the edit's path that is a name.
std::string setting_of(const Edit& edit) {
  for (size_t i = edit.path.size(); i-- > 0;) {
    if (const auto* name = edit.path[i].get_if<std::string>()) return *name;
  }
  return "";
}

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

/// Where no settings were recorded, a schedule's saved length is taken for the script's.
bool is_length(const Edit& edit) {
  return is_among(setting_of(edit), {"T_max", "total_steps", "total_iters"});
}

/// A generator, or a tensor of several numbers, may have been drawn at random.
bool may_be_setting(const Value& value) {
  if (tag_of(value) == "generator") return false;
  const Value made = with_tensors_made(value);
  return made.get_if<at::Tensor>() == nullptr || made.as<at::Tensor>().numel() == 1;
}

/// Whether it only follows from another setting, and so needs no mention.
bool is_derived(const Edit& edit) {
  return is_among(setting_of(edit), {"base_lrs", "base_values", "_last_lr", "full_rates",
                                     "end_step", "dlrt.rates", "dlrt.full_rates", "dlrt.bases"});
}

/// Python's 0 is C++'s 0.0.
bool is_same_number(const Value& first, const Value& second) {
  const auto is_number = [](const Value& value) {
    return value.get_if<int64_t>() != nullptr || value.get_if<double>() != nullptr;
  };
  return is_number(first) && is_number(second) && number_in(first) == number_in(second);
}

std::string describe_setting(const Value& value) {
  const Value plain = with_tensors_made(value);
  const auto* tensor = plain.get_if<at::Tensor>();
  const bool is_real =
      plain.get_if<double>() != nullptr || (tensor != nullptr && tensor->numel() == 1);
  return is_real ? fmt::format("{:g}", number_in(plain)) : plain.describe();
}

}  // namespace

void ScriptStart::note() {
  objects_.clear();
  for (const auto& [name, stateful] : state_) {
    stateful->note_start();
    Object& object = objects_[name];
    object.stateful = stateful;
    if (const std::optional<Value> settings = stateful->settings())
      object.settings = inlined(with_large_tensors_left_out(name, *settings));
    if (stateful->role() <= Stateful::Role::Optimizer) continue;
    if (const std::optional<Value> tree = stateful->script_state()) object.keys = keys_of(*tree);
  }
}

Value ScriptStart::records() const {
  Value::Dict records;
  for (const auto& [name, object] : objects_) {
    Value::Dict record;
    if (object.settings) record.emplace_back("settings", *object.settings);
    if (object.keys) {
      const Value now = object.stateful->script_state().value_or(Value());
      record.emplace_back("removed", removed_keys(*object.keys, now));
    } else if (object.stateful->role() == Stateful::Role::Model) {
      const Value changed = object.stateful->script_state().value_or(Value::Dict());
      if (!changed.as<Value::Dict>().empty()) record.emplace_back("state", changed);
    }
    if (!record.empty()) records.emplace_back(name, std::move(record));
  }
  return records;
}

Value ScriptStart::with_new_keys(const std::string& name, const Value& saved, const Value& live,
                                 const Value* record) const {
  const Object& object = objects_.at(name);
  const Value* removed = record != nullptr ? record->find("removed") : nullptr;
  // An object of the script's own may have had its reasons to leave a key out.
  if (!object.keys || (removed == nullptr && object.stateful->role() == Stateful::Role::Other))
    return saved;
  return with_added_keys(saved, live, *object.keys,
                         removed != nullptr ? removed->as<Value::List>() : Value::List());
}

void ScriptStart::forget_comparisons() {
  loaded_.clear();
  changes_.clear();
  doubts_.clear();
  undo_.clear();
}

void ScriptStart::compare_settings(const std::string& name, const Value* record) {
  const Object& object = objects_.at(name);
  if (!object.settings) return;
  loaded_.push_back(name);
  const Value* recorded = record != nullptr ? record->find("settings") : nullptr;
  const Value before = recorded != nullptr
                           ? *recorded
                           : inlined(with_large_tensors_left_out(
                                 name, object.stateful->settings().value_or(Value())));
  // What an optimizer had after it had trained need not have been the script's choice.
  const auto was_untrained = [](const Value& settings) {
    return value_at(settings, {0, "dlrt.trained"}) == nullptr;
  };
  const bool is_known =
      recorded != nullptr && was_untrained(before) && was_untrained(*object.settings);
  Edits edits;
  add_edits(name, before, *object.settings, edits);
  for (Edit& edit : edits) {
    // A key that only one side has comes from another release of torch, and not from the user.
    const Value* old = value_at(before, edit.path);
    if (old == nullptr || !edit.value || edit.path.empty() || !may_be_setting(*edit.value))
      continue;
    if (is_same_number(*old, *edit.value)) continue;
    if (is_known || is_length(edit)) {
      changes_.push_back({std::move(edit), *old});
    } else if (setting_of(edit) == (value_at(before, {edit.path.front(), "initial_lr"}) != nullptr
                                        ? "initial_lr"
                                        : "lr")) {
      doubts_.push_back(fmt::format("{} keeps the checkpoint's lr of {} instead of the script's {}",
                                    name, describe_setting(*old), describe_setting(*edit.value)));
    }
  }
}

/// A rate that the run has lowered stays lower by the same factor. Nothing if the rate is a
/// scheduler's, whose own `initial_lr` tells the factor.
std::optional<Edit> ScriptStart::with_decay_kept(const Change& change) const {
  const Object& object = objects_.at(change.edit.object);
  const Value::List rate{change.edit.path.front(), "lr"};
  if (setting_of(change.edit) == "lr" && object.settings &&
      value_at(*object.settings, {rate.front(), "initial_lr"}) != nullptr) {
    return std::nullopt;
  }
  const Value groups = object.stateful->script_state().value_or(Value());
  const Value* now = value_at(groups, rate);
  const Value before = with_tensors_made(change.before);
  const Value after = with_tensors_made(change.edit.value.value_or(Value()));
  Edit edit{change.edit.object, rate, change.edit.value};
  if (now == nullptr || now->is_none() || before.is_none() || after.is_none()) return edit;
  if (number_in(before) == 0 || number_in(*now) == number_in(before)) return edit;
  const double scaled = number_in(*now) / number_in(before) * number_in(after);
  const auto* tensor = now->get_if<at::Tensor>();
  edit.value = tensor != nullptr ? inlined(tensor->clone().fill_(scaled)) : Value(scaled);
  return edit;
}

void ScriptStart::apply_settings(bool says) {
  // A script that tells a new scheduler where the run is has not changed its schedule.
  const auto is_position = [](const Change& each) {
    return is_among(setting_of(each.edit), {"last_epoch", "step"});
  };
  if (std::ranges::any_of(changes_, is_position)) {
    std::erase_if(changes_, [&](const Change& each) {
      return objects_.at(each.edit.object).stateful->role() != Stateful::Role::Optimizer ||
             setting_of(each.edit) == "lr";
    });
  }
  const std::optional<ScriptState> loaded =
      changes_.empty() ? std::nullopt : std::optional(ScriptState(state_));
  Edits of_optimizers;
  Edits of_schedulers;
  std::set<std::string> changed;
  for (const Change& change : changes_) {
    const Edit& edit = change.edit;
    const std::string setting = setting_of(edit);
    const bool is_optimizer =
        objects_.at(edit.object).stateful->role() == Stateful::Role::Optimizer;
    changed.insert(edit.object);
    if (is_optimizer && edit.path.size() == 2 && is_among(setting, {"lr", "initial_lr"})) {
      if (std::optional<Edit> rate = with_decay_kept(change)) of_optimizers.push_back(*rate);
    }
    if (!is_among(setting, {"lr", "_last_lr", "full_rates"}) && !setting.starts_with("dlrt."))
      (is_optimizer ? of_optimizers : of_schedulers).push_back(edit);
  }
  apply_edits(state_, of_schedulers);  // First, since to load a warm-up sets the rates.
  apply_edits(state_, of_optimizers);
  for (const std::string& name : loaded_)
    objects_.at(name).stateful->reschedule(changed.contains(name));
  if (loaded) undo_ = ScriptState(state_).changes_to(*loaded, /*has_peers=*/false).edits;

  if (says && loaded) log_info("using the script's new settings: {}", describe_changes());
  if (says && !doubts_.empty()) {
    log_info(
        "{}, because the checkpoint does not record whether you changed it or training did. To use "
        "a different learning rate, set it after restore().",
        doubts_.front());
  }
}

void ScriptStart::undo_settings() const {
  apply_edits(state_, undo_);
}

std::string ScriptStart::describe_changes() const {
  std::vector<std::string> parts;
  std::set<std::string> named;
  const bool are_all_derived = std::ranges::all_of(changes_, is_derived, &Change::edit);
  for (const auto& [edit, before] : changes_) {
    std::string setting = setting_of(edit) == "initial_lr" ? "lr" : setting_of(edit);
    if (setting.starts_with("dlrt.")) setting.erase(0, setting.find('.') + 1);
    const bool is_scheduled_rate = setting_of(edit) == "lr" && !with_decay_kept({edit, before});
    if ((is_derived(edit) && !are_all_derived) || is_scheduled_rate || !edit.value ||
        !named.insert(edit.object + "/" + setting).second) {
      continue;
    }
    parts.push_back(fmt::format("{}'s {} is {} (was {})", edit.object, setting,
                                describe_setting(edit.value.value_or(Value())),
                                describe_setting(before)));
  }
  return parts.empty() ? "the schedule has changed" : fmt::format("{}", fmt::join(parts, "; "));
}

}  // namespace dlrt
