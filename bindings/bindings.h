#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "dlrt/value.h"
#include "support/optimizer_tree.h"

namespace dlrt::bindings {

void bind_errors(py::module_& module);
void bind_state(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_checkpointer(py::module_& module);
void bind_spot(py::module_& module);
void bind_amp(py::module_& module);
void bind_data(py::module_& module);
void bind_image_ops(py::module_& module);
void bind_loader(py::module_& module);
void bind_streaming(py::module_& module);
void bind_samples(py::module_& module);
void bind_digest(py::module_& module);
void bind_world(py::module_& module);
void bind_meter(py::module_& module);
void bind_drill(py::module_& module);
void bind_heartbeat(py::module_& module);
void bind_tuning(py::module_& module);

/// Between a Value and the form that `dlrt._state.tree` gives it, where a tuple is `(tag, *items)`.
Value to_value(py::handle object);
py::object to_python(const Value& value);

/// For paths, which need not be UTF-8.
inline std::vector<py::bytes> as_bytes(const std::vector<std::string>& texts) {
  return {texts.begin(), texts.end()};
}

/// Raises, as Python warnings, those that any C++ thread has given since the last call, and logs
/// its lines.
void flush_warnings();

/// Runs real work: without the GIL, and with its warnings raised afterwards.
template <class Work>
auto run(const Work& work) {
  const auto released = [&] {
    try {
      const py::gil_scoped_release release;
      return work();
    } catch (...) {
      flush_warnings();
      throw;
    }
  };
  if constexpr (std::is_void_v<decltype(work())>) {
    released();
    flush_warnings();
  } else {
    auto result = released();
    flush_warnings();
    return result;
  }
}

/// A method as a function that calls it through `run`.
template <class Result, class Self, class... Args>
auto running(Result (Self::*method)(Args...)) {
  return
      [method](Self& self, Args... args) { return run([&] { return (self.*method)(args...); }); };
}

template <class Result, class Self, class... Args>
auto running(Result (Self::*method)(Args...) const) {
  return [method](const Self& self, Args... args) {
    return run([&] { return (self.*method)(args...); });
  };
}

/// Makes an object that owns threads. Its destructor waits for them, so it runs without the GIL;
/// and never in a forked child, which has the object but not the threads.
template <class T, class... Args>
std::shared_ptr<T> make_threaded(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [owner = getpid()](T* object) {
            if (getpid() != owner) return;
            std::optional<py::gil_scoped_release> release;
            if (PyGILState_Check() != 0) release.emplace();
            delete object;
          }};
}

}  // namespace dlrt::bindings

template <>
struct pybind11::detail::type_caster<dlrt::Value> {
  PYBIND11_TYPE_CASTER(dlrt::Value, const_name("object"));

  bool load(handle source, bool /*convert*/) {
    value = isinstance<dlrt::OptimizerTree>(source)
                ? source.cast<const dlrt::OptimizerTree&>().to_value()
                : dlrt::bindings::to_value(source);
    return true;
  }
  static handle cast(const dlrt::Value& source, return_value_policy /*policy*/, handle /*parent*/) {
    return dlrt::bindings::to_python(source).release();
  }
};
