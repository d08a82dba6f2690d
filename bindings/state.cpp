#include "bindings.h"
#include "dlrt/stateful.h"

namespace dlrt::bindings {
namespace {

Value::List to_items(py::handle sequence, size_t skip) {
  Value::List items;
  items.reserve(py::len(sequence));
  for (const py::handle item : sequence) {
    if (skip > 0) {
      --skip;
    } else {
      items.push_back(to_value(item));
    }
  }
  return items;
}

/// A Stateful whose methods are Python callables.
struct PythonStateful final : Stateful {
  Role kind = Role::Other;
  bool is_fenced = false;
  std::function<Value()> get;
  std::function<Value()> get_outline;
  std::function<std::vector<std::string>()> own_keys;
  std::function<void(const Value&)> set;
  std::function<std::vector<at::Tensor>()> trainable;
  std::function<NamedTensors()> get_weights;
  std::function<NamedTensors()> get_buffers;
  std::function<Value()> get_script_state;  ///< Null if it has none.
  std::function<void(const Value&)> set_script_state;
  std::function<Value(const Value&, const Value&)> get_outline_for;
  std::function<std::vector<std::string>(const Value&)> get_mismatches;
  std::function<std::vector<std::string>()> get_prefixes;
  std::function<Value()> get_settings;
  std::function<void(bool)> follow_settings;
  std::function<void()> take_start;
  std::function<void()> check;

  Value state_dict() const override { return get(); }
  void load_state_dict(const Value& state) override { set(state); }
  Value outline() const override { return get_outline(); }
  std::vector<std::string> per_rank_keys() const override { return own_keys(); }
  Role role() const override { return kind; }
  bool fenced() const override { return is_fenced; }
  std::vector<at::Tensor> parameters() const override { return trainable(); }
  NamedTensors weights() const override { return get_weights(); }
  NamedTensors buffers() const override { return get_buffers(); }
  std::optional<Value> script_state() const override {
    return get_script_state ? std::optional(get_script_state()) : std::nullopt;
  }
  void load_script_state(const Value& state) override { set_script_state(state); }
  Value outline_for(const Value& saved, const Value& saved_settings) override {
    return get_outline_for(kind == Role::Optimizer ? saved : Value(), saved_settings);
  }
  std::vector<std::string> mismatches(const Value& saved) const override {
    return get_mismatches(saved);
  }
  std::vector<std::string> self_loading_prefixes() const override { return get_prefixes(); }
  std::optional<Value> settings() const override {
    Value tree = get_settings();
    return tree.is_none() ? std::nullopt : std::optional(std::move(tree));
  }
  void reschedule(bool has_new_settings) override { follow_settings(has_new_settings); }
  void note_start() override { take_start(); }
  void check_restorable() const override { check(); }
};

void bind_optimizer_tree(py::module_& module) {
  using Parameters = std::vector<std::tuple<std::string, int64_t, std::vector<int64_t>>>;
  const auto get_parameters = [](const OptimizerTree& self) {
    Parameters all;
    for (const auto& [name, group, shape] : self.parameters) all.emplace_back(name, group, shape);
    return all;
  };
  const auto set_parameters = [](OptimizerTree& self, Parameters all) {
    self.parameters.clear();
    for (auto& [name, group, shape] : all)
      self.parameters.push_back({std::move(name), group, std::move(shape)});
  };
  py::class_<OptimizerTree> tree(module, "OptimizerTree");
  tree.def(py::init<>())
      .def_static("of",
                  [](const Value& value) {
                    return OptimizerTree::matches(value) ? std::optional(OptimizerTree::from(value))
                                                         : std::nullopt;
                  })
      .def("to_torch_form", &OptimizerTree::to_torch_form)
      .def_property("parameters", get_parameters, set_parameters)
      .def_readwrite("class_name", &OptimizerTree::class_name)
      .def_readwrite("param_groups", &OptimizerTree::param_groups)
      .def_readwrite("is_partitioned", &OptimizerTree::is_partitioned)
      .def("hold",
           [](OptimizerTree& self, const Value& held) { self.held = held.as<Value::Dict>(); });
  for (const auto& [name, field] : {std::pair("state", &OptimizerTree::state),
                                    {"shared", &OptimizerTree::shared},
                                    {"extra", &OptimizerTree::extra}}) {
    tree.def_property(
        name, [field](const OptimizerTree& self) { return Value(self.*field); },
        [field](OptimizerTree& self, const Value& value) {
          self.*field = value.as<Value::Dict>();
        });
  }
}

}  // namespace

Value to_value(py::handle object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::str>(object)) return object.cast<std::string>();
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::list>(object)) return to_items(object, 0);
  if (py::isinstance<py::tuple>(object)) {
    return Value::Tagged{object[py::int_(0)].cast<std::string>(), to_items(object, 1)};
  }
  if (py::isinstance<py::dict>(object)) {
    Value::Dict dict;
    dict.reserve(py::len(object));
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(object)) {
      dict.emplace_back(to_value(key), to_value(value));
    }
    return dict;
  }
  return object.cast<at::Tensor>();
}

py::object to_python(const Value& value) {
  if (const auto* text = value.get_if<std::string>()) {  // A path need not be UTF-8.
    return py::reinterpret_steal<py::object>(
        PyUnicode_DecodeUTF8(text->data(), std::ssize(*text), "surrogateescape"));
  }
  if (const auto* flag = value.get_if<bool>()) return py::bool_(*flag);
  if (const auto* integer = value.get_if<int64_t>()) return py::int_(*integer);
  if (const auto* real = value.get_if<double>()) return py::float_(*real);
  if (const auto* tensor = value.get_if<at::Tensor>()) return py::cast(*tensor);
  if (const auto* list = value.get_if<Value::List>()) return py::cast(*list);
  if (const auto* tagged = value.get_if<Value::Tagged>()) {
    return py::make_tuple(tagged->tag) + py::tuple(py::cast(tagged->items));
  }
  if (const auto* entries = value.get_if<Value::Dict>()) {
    py::dict dict;
    for (const auto& [key, item] : *entries) dict[to_python(key)] = to_python(item);
    return dict;
  }
  return py::none();
}

void bind_state(py::module_& module) {
  bind_optimizer_tree(module);
  py::enum_<Stateful::Role>(module, "Role")
      .value("MODEL", Stateful::Role::Model)
      .value("OPTIMIZER", Stateful::Role::Optimizer)
      .value("IN_PLACE", Stateful::Role::InPlace)
      .value("OTHER", Stateful::Role::Other);

  py::class_<Stateful, std::shared_ptr<Stateful>>(module, "Stateful")
      .def("state_dict", running(&Stateful::state_dict))
      .def("outline", running(&Stateful::outline))
      .def("load_state_dict", running(&Stateful::load_state_dict))
      .def("per_rank_keys", &Stateful::per_rank_keys);

  module.def("stateful", [](py::handle adapter) -> std::shared_ptr<Stateful> {
    auto object = std::make_shared<PythonStateful>();
    object->kind = adapter.attr("role").cast<Stateful::Role>();
    object->is_fenced = adapter.attr("fenced").cast<bool>();
    const auto take = [&]<class Function>(Function& function, const char* name) {
      function = adapter.attr(name).cast<Function>();
    };
    take(object->get, "get");
    take(object->set, "set");
    take(object->get_outline, "outline");
    take(object->get_outline_for, "outline_for");
    take(object->get_mismatches, "mismatches");
    take(object->get_prefixes, "self_loading_prefixes");
    take(object->own_keys, "per_rank_keys");
    take(object->trainable, "parameters");
    take(object->get_weights, "weights");
    take(object->get_buffers, "buffers");
    take(object->get_settings, "settings");
    take(object->follow_settings, "reschedule");
    take(object->take_start, "note_start");
    take(object->check, "check_restorable");
    if (adapter.attr("has_script_state").cast<bool>()) {
      take(object->get_script_state, "get_script_state");
      take(object->set_script_state, "set_script_state");
    }
    return object;
  });
  module.def("per_rank", &per_rank);
  module.def("differences",
             [](const Value& a, const Value& b) { return run([&] { return differences(a, b); }); });
}

}  // namespace dlrt::bindings
